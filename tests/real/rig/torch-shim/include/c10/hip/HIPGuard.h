#pragma once
#include <c10/core/DeviceGuard.h>
namespace at::cuda { using OptionalCUDAGuard = c10::OptionalDeviceGuard; }
