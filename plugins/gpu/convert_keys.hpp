// The one kernel that Colligo has. It is PTX, which CUDA's driver compiles, so that the build needs no toolkit.
#pragma once

#include <cstddef>

#include "device/driver.hpp"

namespace colligo::plugin {

static_assert(sizeof(device::KeyConversion) == 48 && offsetof(device::KeyConversion, infinity) == 16 &&
              offsetof(device::KeyConversion, count) == 32 && offsetof(device::KeyConversion, from_size) == 40);

/// Carries out a `device::KeyConversion`, with a thread for each element.
inline constexpr const char* convert_keys_ptx = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry convert_keys(.param .align 8 .b8 conversion[48]) {
  .reg .pred %past_end, %is2, %is4, %is8, %nan;
  .reg .b32 %block, %width, %thread, %index, %count, %size, %shift;
  .reg .b64 %address, %value, %magnitude, %flip, %infinity, %nan_key;

  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %index, %block, %width, %thread;
  ld.param.u32 %count, [conversion + 32];
  setp.ge.u32 %past_end, %index, %count;
  @%past_end ret;

  // value = from[index] << (64 - 8 * from_size)
  ld.param.u64 %address, [conversion + 8];
  ld.param.u32 %size, [conversion + 40];
  mad.wide.u32 %address, %index, %size, %address;
  setp.eq.u32 %is2, %size, 2;
  setp.eq.u32 %is4, %size, 4;
  setp.eq.u32 %is8, %size, 8;
  @%is2 ld.u16 %value, [%address];
  @%is4 ld.u32 %value, [%address];
  @%is8 ld.u64 %value, [%address];
  mad.lo.s32 %shift, %size, -8, 64;
  shl.b64 %value, %value, %shift;

  // value = magnitude > infinity ? nan_key : value < 0 ? value ^ INT64_MAX : value
  ld.param.u64 %infinity, [conversion + 16];
  ld.param.u64 %nan_key, [conversion + 24];
  and.b64 %magnitude, %value, 0x7fffffffffffffff;
  setp.gt.s64 %nan, %magnitude, %infinity;
  shr.s64 %flip, %value, 63;
  shr.u64 %flip, %flip, 1;
  xor.b64 %value, %value, %flip;
  selp.b64 %value, %nan_key, %value, %nan;

  // to[index] = value >> (64 - 8 * to_size)
  ld.param.u64 %address, [conversion];
  ld.param.u32 %size, [conversion + 36];
  mad.wide.u32 %address, %index, %size, %address;
  mad.lo.s32 %shift, %size, -8, 64;
  shr.u64 %value, %value, %shift;
  setp.eq.u32 %is2, %size, 2;
  setp.eq.u32 %is4, %size, 4;
  setp.eq.u32 %is8, %size, 8;
  @%is2 st.u16 [%address], %value;
  @%is4 st.u32 [%address], %value;
  @%is8 st.u64 [%address], %value;
  ret;
}
)";

}  // namespace colligo::plugin
