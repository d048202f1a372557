// Numbers that CUDA and HIP share.
#pragma once

namespace colligo::plugin::gpu {

inline constexpr int not_ready = 600;
inline constexpr int implicit_capture = 906;  // The default stream would join another stream's capture.
inline constexpr int relaxed_capture = 2;
inline constexpr unsigned non_blocking_stream = 1;
inline constexpr unsigned untimed_event = 2;
inline constexpr unsigned portable_memory = 1;
inline constexpr int attribute_memory_type = 2;
inline constexpr int attribute_is_managed = 8;
inline constexpr int attribute_device = 9;
inline constexpr unsigned device_memory = 2;

}  // namespace colligo::plugin::gpu
