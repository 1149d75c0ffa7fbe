// RUN: tilec opt %s -p lower-collectives | filecheck %s

// A row across four warps is summed in each, and their parts meet in shared memory.
// CHECK-LABEL: func.func @long_row(
// CHECK:       %[[PARTS:.*]] = sm.warp_reduce {{.*}} : !tile.tile<f32[4], "t4:32">
// CHECK-NEXT:  sm.to_shared %[[PARTS]]
// CHECK-NEXT:  %[[ALL:.*]] = sm.from_shared {{.*}} : !tile.tile<f32[4], "r4">
// CHECK-NEXT:  sm.warp_reduce %[[ALL]]
func.func @long_row(%x: !tile.tensor<f32["M", 4096] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64) attributes {names = ["x", "y", "M"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c4096 = tile.constant value="4096" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  tile.stage blocks(%M_1) label="long_row" warps=4 {
    %block = sm.query what="block" : i64
    %i = tile.map min(%block, %M_1) : i64
    %x_tile = tile.load %x, %zero_f32 starts(%i, %c0) steps(%c1, %c1) lengths(%c4096) axes=[-1, 0] vector=4 : !tile.tile<f32[4096], "r4 t128:1 r8">
    %0 = tile.reduce %x_tile kind="add" axis=0 : !tile.tile<f32[1], "-">
    %1 = tile.view %0 axes=[] : f32
    tile.store %y, %1 starts(%i) steps(%c1) axes=[-1]
  }
  func.return
}

// -----

// A row within one warp needs shuffles alone.
// CHECK-LABEL: func.func @short_rows(
// CHECK:       sm.warp_reduce
// CHECK-NOT:   sm.to_shared
func.func @short_rows(%x: !tile.tensor<f32["M", 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64) attributes {names = ["x", "y", "M"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c64 = tile.constant value="64" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c64) : i64
  tile.stage blocks(%0) label="short_rows" warps=4 {
    %block = sm.query what="block" : i64
    %m = tile.map min(%block, %0) : i64
    %1 = tile.map mul(%m, %c64) : i64
    %m_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
    %2 = tile.map add(%m_start, %c64) : i64
    %m_stop = tile.map min(%2, %M_1) : i64
    %3 = tile.map sub(%m_stop, %m_start) : i64
    %m_length = tile.assume %3 low=1 high=64 divisor=1 : i64
    %x_tile = tile.load %x, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) lengths(%m_length, %c64) axes=[0, 1] vector=4 : !tile.tile<f32[64, 64], "t8:16 r8, r4 t16:1">
    %4 = tile.reduce %x_tile kind="add" axis=1 : !tile.tile<f32[64, 1], "t8:16 r8, -">
    %5 = tile.view %4 axes=[0] : !tile.tile<f32[64], "t8:16 r8">
    tile.store %y, %5 starts(%m_start) steps(%c1) lengths(%m_length) axes=[0] vector=1
  }
  func.return
}

// -----

// A maximum of 16-bit floats is taken in pairs.
// CHECK-LABEL: func.func @in_pairs(
// CHECK:       sm.warp_reduce {{.*}} {packed}
func.func @in_pairs() attributes {names = [], target = "sm_90a"} {
  tile.stage label="in_pairs" warps=1 {
    %x = tile.constant value="1.0" : !tile.tile<bf16[256], "r8 t32:1">
    %wide = tile.map cast(%x) : !tile.tile<f32[256], "r8 t32:1">
    %top = tile.reduce %wide kind="max" axis=0 : !tile.tile<f32[1], "-">
  }
  func.return
}

// -----

// Each warp scans its segment, and only their totals meet in shared memory.
// CHECK-LABEL: func.func @running(
// CHECK:       tile.scan {{.*}} axis=1
// CHECK:       sm.to_shared {{.*}} : !sm.shared<f32[4]>
// CHECK:       tile.scan {{.*}} axis=0
// CHECK:       } : !tile.tile<f32[4, 1], "r4, -">
// CHECK:       sm.slice {{.*}} : !tile.tile<f32[4, 1], "t4:32, -">
func.func @running(%x: !tile.tensor<f32[1024] unit 0 align 16 mappable>, %y: !tile.tensor<f32[1024] unit 0 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %0 = tile.constant value="0.0" : f32
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0" : i64
  %3 = tile.constant value="1024" : i64
  tile.stage blocks(%1) label="running" warps=4 {
    sm.await_launch
    %4 = tile.load %x, %0 starts(%2) steps(%1) lengths(%3) axes=[0] vector=4 : !tile.tile<f32[1024], "r4 t32:1 r2 t4:32">
    %5 = tile.scan sources(%4) axis=0 reverse=0 {
    ^bb0(%6: f32, %7: f32):
      %8 = tile.map add(%6, %7) : f32
      tile.yield values(%8)
    } : !tile.tile<f32[1024], "r4 t32:1 r2 t4:32">
    tile.store %y, %5 starts(%2) steps(%1) lengths(%3) axes=[0] vector=4
  }
  func.return
}

// -----

// Each warp offers a row, and all read the one that is meant.
// CHECK-LABEL: func.func @one_row(
// CHECK:       %[[OFFERS:.*]] = sm.to_shared
// CHECK:       sm.from_shared %[[OFFERS]] indices(
func.func @one_row(%x: !tile.tensor<f32[8, 128] unit 1 align 16 mappable>, %r: !tile.tensor<i64[1] unit 0 align 16 mappable>, %y: !tile.tensor<f32[128] unit 0 align 16 mappable>) attributes {names = ["x", "r", "y"], target = "sm_90a"} {
  %0 = tile.constant value="0.0" : f32
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0" : i64
  %3 = tile.constant value="128" : i64
  %4 = tile.constant value="8" : i64
  %5 = tile.constant value="1" : i1
  tile.stage blocks(%1) label="one_row" warps=4 {
    sm.await_launch
    %6 = tile.load %x, %0 starts(%2, %2) steps(%1, %1) lengths(%4, %3) axes=[0, 1] vector=4 : !tile.tile<f32[8, 128], "t4:32 r2, r4 t32:1">
    %7 = tile.load %r, %2 starts(%2) steps(%1) mask(%5) axes=[-1] : i64
    %8 = tile.map ge(%7, %2) : i1
    %9 = tile.map lt(%7, %4) : i1
    %10 = tile.map and(%8, %9) : i1
    %11 = sm.slice %6, %7 axis=0 : !tile.tile<f32[1, 128], "-, r4 t32:1">
    %12 = tile.view %11 axes=[1] : !tile.tile<f32[128], "r4 t32:1">
    %13 = tile.map broadcast(%10) : !tile.tile<bool[128], "r4 t32:1">
    %14 = tile.map select(%13, %12, %0) : !tile.tile<f32[128], "r4 t32:1">
    tile.store %y, %14 starts(%2) steps(%1) lengths(%3) axes=[0] vector=4
  }
  func.return
}
