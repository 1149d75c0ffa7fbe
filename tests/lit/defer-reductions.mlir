// RUN: tilec opt %s -p defer-reductions | filecheck %s

// total = total * 0.5 + sum(x): each thread keeps its part, and the parts meet after the loop.
// CHECK-LABEL: func.func @deferred(
// CHECK:       tile.load
// CHECK:       sm.warp_reduce {{.*}} : !tile.tile<f32[128], "t128:1">
// CHECK-NOT:   tile.reduce
// CHECK:       scf.yield
// CHECK:       tile.reduce
func.func @deferred(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %half = tile.constant value="0.5" : f32
  %c4096 = tile.constant value="4096" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c4096) : i64
  tile.stage blocks(%M_1) label="deferred" warps=4 {
    %block = sm.query what="block" : i64
    %i = tile.map min(%block, %M_1) : i64
    %total = tile.constant value="0.0" : !tile.tile<f32[1], "-">
    %total_1 = scf.for %n = %c0 to %0 step %c1 iter_args(%total_2 = %total) -> (!tile.tile<f32[1], "-">) : i64 {
      %1 = tile.map mul(%n, %c4096) : i64
      %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
      %2 = tile.map add(%n_start, %c4096) : i64
      %n_stop = tile.map min(%2, %N_1) : i64
      %3 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %3 low=1 high=4096 divisor=1 : i64
      %4 = tile.map mul(%total_2, %half) : !tile.tile<f32[1], "-">
      %5 = tile.map sub(%N_1, %n_start) : i64
      %6 = tile.map max(%5, %c0) : i64
      %7 = tile.map min(%n_length, %6) : i64
      %x_tile = tile.load %x, %zero_f32 starts(%i, %n_start) steps(%c1, %c1) lengths(%7) axes=[-1, 0] vector=4 : !tile.tile<f32[4096], "r4 t128:1 r8">
      %8 = tile.reduce %x_tile kind="add" axis=0 : !tile.tile<f32[1], "-">
      %total_3 = tile.map add(%4, %8) : !tile.tile<f32[1], "-">
      scf.yield %total_3 : !tile.tile<f32[1], "-">
    }
    %9 = sm.to_shared %total_1 : !sm.shared<f32[1]>
    %10 = sm.from_shared %9 indices(%c0) : f32
    tile.store %y, %10 starts(%i) steps(%c1) axes=[-1]
  }
  func.return
}

// -----

// Parts that cancel could overflow under a larger factor.
// CHECK-LABEL: func.func @growing(
// CHECK-NOT:   sm.warp_reduce
func.func @growing(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c2_f32 = tile.constant value="2.0" : f32
  %c4096 = tile.constant value="4096" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c4096) : i64
  tile.stage blocks(%M_1) label="growing" warps=4 {
    %block = sm.query what="block" : i64
    %i = tile.map min(%block, %M_1) : i64
    %total = tile.constant value="0.0" : !tile.tile<f32[1], "-">
    %total_1 = scf.for %n = %c0 to %0 step %c1 iter_args(%total_2 = %total) -> (!tile.tile<f32[1], "-">) : i64 {
      %1 = tile.map mul(%n, %c4096) : i64
      %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
      %2 = tile.map add(%n_start, %c4096) : i64
      %n_stop = tile.map min(%2, %N_1) : i64
      %3 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %3 low=1 high=4096 divisor=1 : i64
      %4 = tile.map mul(%total_2, %c2_f32) : !tile.tile<f32[1], "-">
      %5 = tile.map sub(%N_1, %n_start) : i64
      %6 = tile.map max(%5, %c0) : i64
      %7 = tile.map min(%n_length, %6) : i64
      %x_tile = tile.load %x, %zero_f32 starts(%i, %n_start) steps(%c1, %c1) lengths(%7) axes=[-1, 0] vector=4 : !tile.tile<f32[4096], "r4 t128:1 r8">
      %8 = tile.reduce %x_tile kind="add" axis=0 : !tile.tile<f32[1], "-">
      %total_3 = tile.map add(%4, %8) : !tile.tile<f32[1], "-">
      scf.yield %total_3 : !tile.tile<f32[1], "-">
    }
    %9 = sm.to_shared %total_1 : !sm.shared<f32[1]>
    %10 = sm.from_shared %9 indices(%c0) : f32
    tile.store %y, %10 starts(%i) steps(%c1) axes=[-1]
  }
  func.return
}

// -----

// A running maximum only rises, so the factor of an online softmax is at most 1.
// CHECK-LABEL: func.func @online_softmax(
// CHECK:       sm.warp_reduce {{.*}} kind="add"
!f32_4096 = !tile.tile<f32[4096], "r4 t128:1 r8">
func.func @online_softmax(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %neg_inf = tile.constant value="-inf" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %ln2 = tile.constant value="0.6931471824645996" : f32
  %c4096 = tile.constant value="4096" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c4096) : i64
  tile.stage blocks(%M_1) label="online_softmax" warps=4 {
    %block = sm.query what="block" : i64
    %i = tile.map min(%block, %M_1) : i64
    %total = tile.constant value="0.0" : !tile.tile<f32[1], "-">
    %top = tile.constant value="-inf" : !tile.tile<f32[1], "-">
    %total_1, %top_1 = scf.for %n = %c0 to %0 step %c1 iter_args(%total_2 = %total, %top_2 = %top) -> (!tile.tile<f32[1], "-">, !tile.tile<f32[1], "-">) : i64 {
      %1 = tile.map mul(%n, %c4096) : i64
      %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
      %2 = tile.map add(%n_start, %c4096) : i64
      %n_stop = tile.map min(%2, %N_1) : i64
      %3 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %3 low=1 high=4096 divisor=1 : i64
      %4 = tile.map sub(%N_1, %n_start) : i64
      %5 = tile.map max(%4, %c0) : i64
      %6 = tile.map min(%n_length, %5) : i64
      %x_tile = tile.load %x, %zero_f32 starts(%i, %n_start) steps(%c1, %c1) lengths(%6) axes=[-1, 0] vector=4 : !f32_4096
      %7 = tile.iota axis=0 : !tile.tile<i64[4096], "r4 t128:1 r8">
      %8 = tile.map lt(%7, %n_length) : !tile.tile<bool[4096], "r4 t128:1 r8">
      %9 = tile.map select(%8, %x_tile, %neg_inf) : !f32_4096
      %10 = tile.reduce %9 kind="max" axis=0 : !tile.tile<f32[1], "-">
      %new = tile.map max(%top_2, %10) : !tile.tile<f32[1], "-">
      %11 = tile.map eq(%new, %neg_inf) : !tile.tile<bool[1], "-">
      %shift = tile.map select(%11, %zero_f32, %new) : !tile.tile<f32[1], "-">
      %12 = tile.map sub(%top_2, %shift) : !tile.tile<f32[1], "-">
      %13 = tile.map mul(%12, %log2e) : !tile.tile<f32[1], "-">
      %14 = tile.map exp2(%13) : !tile.tile<f32[1], "-">
      %15 = tile.map mul(%total_2, %14) : !tile.tile<f32[1], "-">
      %16 = tile.map sub(%9, %shift) : !f32_4096
      %17 = tile.map mul(%16, %log2e) : !f32_4096
      %18 = tile.map exp2(%17) : !f32_4096
      %19 = tile.reduce %18 kind="add" axis=0 : !tile.tile<f32[1], "-">
      %total_3 = tile.map add(%15, %19) : !tile.tile<f32[1], "-">
      scf.yield %total_3, %new : !tile.tile<f32[1], "-">, !tile.tile<f32[1], "-">
    }
    %20 = tile.map log2(%total_1) {smooth} : !tile.tile<f32[1], "-">
    %21 = tile.map mul(%20, %ln2) : !tile.tile<f32[1], "-">
    %22 = tile.map add(%top_1, %21) : !tile.tile<f32[1], "-">
    %23 = sm.to_shared %22 : !sm.shared<f32[1]>
    %24 = sm.from_shared %23 indices(%c0) : f32
    tile.store %y, %24 starts(%i) steps(%c1) axes=[-1]
  }
  func.return
}

// -----

// The loop looks at the running sum, which must therefore be whole.
// CHECK-LABEL: func.func @watched(
// CHECK-NOT:   sm.warp_reduce
func.func @watched(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c4096 = tile.constant value="4096" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c4096) : i64
  tile.stage blocks(%M_1) label="watched" warps=4 {
    %block = sm.query what="block" : i64
    %i = tile.map min(%block, %M_1) : i64
    %total = tile.constant value="0.0" : !tile.tile<f32[1], "-">
    %total_1 = scf.for %n = %c0 to %0 step %c1 iter_args(%total_2 = %total) -> (!tile.tile<f32[1], "-">) : i64 {
      %1 = tile.map mul(%n, %c4096) : i64
      %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
      %2 = tile.map add(%n_start, %c4096) : i64
      %n_stop = tile.map min(%2, %N_1) : i64
      %3 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %3 low=1 high=4096 divisor=1 : i64
      %4 = tile.map sub(%N_1, %n_start) : i64
      %5 = tile.map max(%4, %c0) : i64
      %6 = tile.map min(%n_length, %5) : i64
      %x_tile = tile.load %x, %zero_f32 starts(%i, %n_start) steps(%c1, %c1) lengths(%6) axes=[-1, 0] vector=4 : !tile.tile<f32[4096], "r4 t128:1 r8">
      %7 = tile.map sub(%x_tile, %total_2) : !tile.tile<f32[4096], "r4 t128:1 r8">
      tile.store %y, %7 starts(%i, %n_start) steps(%c1, %c1) lengths(%6) axes=[-1, 0] vector=4
      %8 = tile.reduce %x_tile kind="add" axis=0 : !tile.tile<f32[1], "-">
      %total_3 = tile.map add(%total_2, %8) : !tile.tile<f32[1], "-">
      scf.yield %total_3 : !tile.tile<f32[1], "-">
    }
  }
  func.return
}
