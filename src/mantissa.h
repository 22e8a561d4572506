// Mantissa: autograd with mixed precision built in. This is the one header to include.
#pragma once

#include "amp/autocast.h"
#include "amp/precision.h"
#include "amp/scaler.h"
#include "autograd/creation.h"
#include "autograd/grad.h"
#include "autograd/model_ops.h"
#include "autograd/ops.h"
#include "io/checkpoint.h"
#include "io/files.h"
#include "nn/init.h"
#include "nn/layers.h"
#include "nn/norms.h"
#include "optim/clip.h"
#include "optim/first_order.h"
#include "optim/lbfgs.h"
#include "optim/schedule.h"
