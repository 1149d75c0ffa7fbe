// RUN: tilec opt %s -p insert-barriers | filecheck %s

// Another thread may have written the row, and may still be reading it next time round.
// CHECK-LABEL: func.func @staircase(
// CHECK:       sm.barrier
// CHECK-NEXT:  tile.load %x
// CHECK:       sm.barrier
// CHECK-NEXT:  tile.store %x
func.func @staircase(%x: !tile.tensor<f32["M", 256] unit 1 align 16 mappable>, %M: i64) attributes {names = ["x", "M"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %one_f32 = tile.constant value="1.0" : f32
  %zero_i32 = tile.constant value="0" : i32
  %one_i32 = tile.constant value="1" : i32
  %c256_i32 = tile.constant value="256" : i32
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %0 = tile.map sub(%M_1, %c1) : i64
  %1 = tile.map cast(%0) : i32
  %2 = tile.map cast(%M_1) : i32
  tile.stage blocks(%c1) label="staircase" warps=4 shared_bytes=0 {
    sm.await_launch
    scf.for %i = %zero_i32 to %1 step %one_i32 : i32 {
      %3 = tile.map lt(%i, %2) {no_wrap} : i1
      %x_tile = tile.load %x, %zero_f32 starts(%i, %zero_i32) steps(%c1, %c1) lengths(%c256_i32) mask(%3) axes=[-1, 0] vector=2 : !tile.tile<f32[256], "r2 t128:1">
      %4 = tile.map add(%x_tile, %one_f32) : !tile.tile<f32[256], "r2 t128:1">
      %5 = tile.map add(%i, %one_i32) : i32
      %6 = tile.map lt(%5, %2) {no_wrap} : i1
      tile.store %x, %4 starts(%5, %zero_i32) steps(%c1, %c1) lengths(%c256_i32) mask(%6) axes=[-1, 0] vector=2
    }
  }
  func.return
}

// -----

// The tensor cores read through another proxy than the threads wrote through.
// CHECK-LABEL: func.func @computed(
// CHECK:       sm.to_shared
// CHECK-NEXT:  sm.proxy_fence
// CHECK:       sm.barrier
// CHECK-NEXT:  sm.mma
func.func @computed(%a: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %b: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %c: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c1 = tile.constant value="1" : i64
  %zero_i32 = tile.constant value="0" : i32
  %c64_i32 = tile.constant value="64" : i32
  tile.stage blocks(%c1) label="computed" warps=4 resident=1 shared_bytes=24608 {
    %a_1 = sm.channel slots=2 least=1 barriers=24576 offset=0 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    sm.role kind="producer" threads=32 {
      sm.fetch %a_1, %a starts(%zero_i32, %zero_i32) axes=[0, 1]
    }
    sm.role kind="consumer" threads=128 {
      %a_slot = sm.take %a_1 : !sm.shared<bf16[64, 64] swizzle 128>
      %b_tile = tile.load %b, %zero_f32 starts(%zero_i32, %zero_i32) steps(%c1, %c1) lengths(%c64_i32, %c64_i32) axes=[0, 1] vector=4 : !tile.tile<f32[64, 64], "t8:16 r8, r4 t16:1">
      %0 = tile.map cast(%b_tile) : !tile.tile<bf16[64, 64], "t8:16 r8, r4 t16:1">
      %1 = sm.to_shared %0 offset=16384 : !sm.shared<bf16[64, 64] swizzle 128>
      %2 = sm.mma %a_slot, %1 contracted=[1, 0] : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
      %3 = sm.await values(%2) pending=0 : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
      sm.release %a_1
      tile.store %c, %3 starts(%zero_i32, %zero_i32) steps(%c1, %c1) lengths(%c64_i32, %c64_i32) axes=[0, 1] vector=2
    }
  }
  func.return
}

// -----

// A load and a store of different tensors need no barrier.
// CHECK-LABEL: func.func @independent(
// CHECK-NOT:   sm.barrier
func.func @independent(%x: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %c2_f32 = tile.constant value="2.0" : f32
  %zero_f32 = tile.constant value="0.0" : f32
  %c1 = tile.constant value="1" : i64
  %c1024 = tile.constant value="1024" : i64
  %c1024_i32 = tile.constant value="1024" : i32
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  %1 = tile.map cast(%0) : i32
  %2 = tile.map cast(%N_1) : i32
  tile.stage blocks(%0) label="independent" warps=4 shared_bytes=0 {
    %block = sm.query what="block" : i64
    %3 = tile.map cast(%block) : i32
    %n = tile.map min(%3, %1) : i32
    %4 = tile.map mul(%n, %c1024_i32) : i32
    %n_start = tile.assume %4 low=0 high=268435456 divisor=1 : i32
    %5 = tile.map add(%n_start, %c1024_i32) : i32
    %n_stop = tile.map min(%5, %2) : i32
    %6 = tile.map sub(%n_stop, %n_start) : i32
    %n_length = tile.assume %6 low=1 high=1024 divisor=1 : i32
    %x_tile = tile.load %x, %zero_f32 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4 : !tile.tile<f32[1024], "r4 t128:1 r2">
    %7 = tile.map mul(%x_tile, %c2_f32) : !tile.tile<f32[1024], "r4 t128:1 r2">
    tile.store %y, %7 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4
  }
  func.return
}

// -----

// Each trip stores past the last one's elements.
// CHECK-LABEL: func.func @moving_on(
// CHECK-NOT:   sm.barrier
// CHECK:       func.return
func.func @moving_on(%x: !tile.tensor<f32[4096] unit 0 align 16 mappable>) attributes {names = ["x"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0" : i32
  %one = tile.constant value="1" : i32
  %trips = tile.constant value="8" : i32
  %length = tile.constant value="256" : i32
  %stride = tile.constant value="256" : i32
  tile.stage blocks(%c1) label="moving_on" warps=4 shared_bytes=0 {
    scf.for %i = %zero to %trips step %one : i32 {
      %start = tile.map mul(%i, %stride) : i32
      %ones = tile.constant value="1.0" : !tile.tile<f32[256], "r2 t128:1">
      tile.store %x, %ones starts(%start) steps(%c1) lengths(%length) axes=[0] vector=1
    }
  }
  func.return
}

// -----

// Two trips share one element, which different threads store.
// CHECK-LABEL: func.func @overlapping(
// CHECK:       sm.barrier
// CHECK-NEXT:  tile.store %x
func.func @overlapping(%x: !tile.tensor<f32[4096] unit 0 align 16 mappable>) attributes {names = ["x"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0" : i32
  %one = tile.constant value="1" : i32
  %trips = tile.constant value="8" : i32
  %length = tile.constant value="256" : i32
  %stride = tile.constant value="255" : i32
  tile.stage blocks(%c1) label="overlapping" warps=4 shared_bytes=0 {
    scf.for %i = %zero to %trips step %one : i32 {
      %start = tile.map mul(%i, %stride) : i32
      %ones = tile.constant value="1.0" : !tile.tile<f32[256], "r2 t128:1">
      tile.store %x, %ones starts(%start) steps(%c1) lengths(%length) axes=[0] vector=1
    }
  }
  func.return
}
