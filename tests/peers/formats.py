"""The simulated formats against ml_dtypes: every code and tie, and the floats beside them. Usage: formats.py ROUND"""

import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np

INF_AND_NAN, NAN_ONLY, NONE = range(3)
FORMATS = {
    ml_dtypes.bfloat16: INF_AND_NAN,
    np.float16: INF_AND_NAN,
    ml_dtypes.float8_e5m2: INF_AND_NAN,
    ml_dtypes.float8_e4m3: INF_AND_NAN,
    ml_dtypes.float8_e3m4: INF_AND_NAN,
    ml_dtypes.float8_e4m3fn: NAN_ONLY,
    ml_dtypes.float6_e3m2fn: NONE,
    ml_dtypes.float6_e2m3fn: NONE,
    ml_dtypes.float4_e2m1fn: NONE,
}

np.seterr(all="ignore")
for dtype, specials in FORMATS.items():
    info = ml_dtypes.finfo(dtype)
    codes = np.arange(2 ** (info.bits - 1), dtype=np.uint16 if info.bits > 8 else np.uint8).view(dtype).astype(float)
    codes = codes[np.isfinite(codes)]
    codes = np.append(codes, 2 * codes[-1] - codes[-2])  # the tie with this one is where overflow starts
    points = np.concatenate([codes[:-1], (codes[:-1] + codes[1:]) / 2, [3e38]]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(np.inf))])
    points = np.concatenate([points, -points])
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/values.npy", points)
        subprocess.run([sys.argv[1], path, str(info.nexp), str(info.nmant), str(specials)], check=True)
        ours, theirs = np.load(path), points.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))
    print(f"{dtype.__name__}: {len(points)} values agree")
