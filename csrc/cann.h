/* Everything that is loaded at run time: the input of src/cann/bindings.rs. */
#include "cann_hccl.h"
#include "cann_operators.h"
#include "cann_runtime.h"
#include "sfa_kernels.h"
