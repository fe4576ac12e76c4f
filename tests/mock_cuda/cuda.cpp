// A mock of libcuda, the CUDA driver. Its headers form one translation unit, which builds several times faster than
// separate ones.

#include "driver/devices.h"
#include "driver/graphs.h"
#include "driver/memory.h"
#include "driver/modules.h"
#include "driver/streams.h"
