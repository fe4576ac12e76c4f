// A mock of libcuda. Its parts are one translation unit, which builds several times faster.

#include "driver/devices.h"
#include "driver/memory.h"
#include "driver/modules.h"
#include "driver/streams.h"
