// RUN: tilec opt %s -p fill-padding | filecheck %s

// The load fills its padding with -inf, and the maximum needs no mask.
// CHECK-LABEL: func.func @below_the_top(
// CHECK:       [[FILL:%[0-9]+]] = tile.constant value="-inf" : bf16
// CHECK-NEXT:  tile.load %x, [[FILL]]
// CHECK-NOT:   select
func.func @below_the_top(%x: !tile.tensor<bf16["M", "N"] unit 1 align 2>, %y: !tile.tensor<bf16["M", "N"] unit 1 align 2>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %neg_inf = tile.constant value="-inf" : f32
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %N_1 = tile.assume %N low=4097 high=5120 divisor=1 : i64
  %0 = tile.map max(%M_1, %c0) : i64
  %1 = tile.map min(%0, %most_blocks) : i64
  %2 = tile.map mul(%1, %c1) : i64
  tile.stage blocks(%2) label="below_the_top" warps=4 {
    %block = sm.query what="block" : i64
    %3 = tile.map max(%M_1, %c0) : i64
    %m = tile.map min(%block, %3) : i64
    %m_start = tile.assume %m low=0 high=268435456 divisor=1 : i64
    %x_tile = tile.load %x, %zero_bf16 starts(%m_start, %c0) steps(%c1, %c1) lengths(%c1, %N_1) axes=[0, 1] inside=[0] : !tile.tile<bf16[1, 5120]>
    %4 = tile.map cast(%x_tile) : !tile.tile<f32[1, 5120]>
    %5 = tile.iota axis=1 : !tile.tile<i64[1, 5120]>
    %6 = tile.map lt(%5, %N_1) : !tile.tile<bool[1, 5120]>
    %7 = tile.map select(%6, %4, %neg_inf) : !tile.tile<f32[1, 5120]>
    %8 = tile.reduce %7 kind="max" axis=1 : !tile.tile<f32[1, 1]>
    %9 = tile.map sub(%4, %8) : !tile.tile<f32[1, 5120]>
    %10 = tile.map cast(%9) : !tile.tile<bf16[1, 5120]>
    tile.store %y, %10 starts(%m_start, %c0) steps(%c1, %c1) lengths(%c1, %N_1) axes=[0, 1] inside=[0]
  }
  func.return
}

// -----

// This row ends past the tensor, where it reads zeros.
// CHECK-LABEL: func.func @strays(
// CHECK:       tile.load %x, %zero_bf16
// CHECK:       tile.map select
func.func @strays(%x: !tile.tensor<bf16["M", "N"] unit 1 align 2>, %y: !tile.tensor<bf16["M", "N"] unit 1 align 2>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %neg_inf = tile.constant value="-inf" : f32
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %N_1 = tile.assume %N low=4097 high=5120 divisor=1 : i64
  %0 = tile.map max(%M_1, %c0) : i64
  %1 = tile.map min(%0, %most_blocks) : i64
  %2 = tile.map mul(%1, %c1) : i64
  tile.stage blocks(%2) label="strays" warps=4 {
    %block = sm.query what="block" : i64
    %3 = tile.map max(%M_1, %c0) : i64
    %m = tile.map min(%block, %3) : i64
    %m_start = tile.assume %m low=0 high=268435456 divisor=1 : i64
    %x_tile = tile.load %x, %zero_bf16 starts(%m_start, %c1) steps(%c1, %c1) lengths(%c1, %N_1) axes=[0, 1] inside=[0] : !tile.tile<bf16[1, 5120]>
    %4 = tile.map cast(%x_tile) : !tile.tile<f32[1, 5120]>
    %5 = tile.iota axis=1 : !tile.tile<i64[1, 5120]>
    %6 = tile.map lt(%5, %N_1) : !tile.tile<bool[1, 5120]>
    %7 = tile.map select(%6, %4, %neg_inf) : !tile.tile<f32[1, 5120]>
    %8 = tile.reduce %7 kind="max" axis=1 : !tile.tile<f32[1, 1]>
    %9 = tile.map sub(%4, %8) : !tile.tile<f32[1, 5120]>
    %10 = tile.map cast(%9) : !tile.tile<bf16[1, 5120]>
    tile.store %y, %10 starts(%m_start, %c0) steps(%c1, %c1) lengths(%c1, %N_1) axes=[0, 1] inside=[0]
  }
  func.return
}
