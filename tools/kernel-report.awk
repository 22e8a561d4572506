# Turns nvcc's report into one line for each kernel.
/Compiling entry function/ { split($0, quoted, "'"); name = quoted[2]; stack = "" }
/bytes stack frame/ && stack == "" { stack = $1; spilled = $5 }
/Used [0-9]+ registers/ { printf "%3d registers, %3d bytes of stack, %3d spilled: %s\n", $5, stack, spilled, name }
