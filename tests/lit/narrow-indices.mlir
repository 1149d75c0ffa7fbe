// RUN: tilec opt %s -p narrow-indices | filecheck %s

// Indices of a tensor of at most 2**28 elements are divided in 32 bits.
// CHECK-LABEL: func.func @small(
// CHECK:       tile.map shr({{.*}} : !tile.tile<i32[
// CHECK:       tile.map udiv({{.*}} : !tile.tile<i32[
!i64_1024 = !tile.tile<i64[1024], "r4 t128:1 r2">
func.func @small(%x: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %c8 = tile.constant value="8" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c1024 = tile.constant value="1024" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  tile.stage blocks(%0) label="small" warps=4 {
    %block = sm.query what="block" : i64
    %n = tile.map min(%block, %0) : i64
    %1 = tile.map mul(%n, %c1024) : i64
    %n_start = tile.assume %1 low=0 high=268435456 divisor=1 : i64
    %2 = tile.map add(%n_start, %c1024) : i64
    %n_stop = tile.map min(%2, %N_1) : i64
    %3 = tile.map sub(%n_stop, %n_start) : i64
    %n_length = tile.assume %3 low=1 high=1024 divisor=1 : i64
    %4 = tile.iota axis=0 : !i64_1024
    %5 = tile.map add(%n_start, %4) : !i64_1024
    %6 = tile.map floordiv(%5, %c8) : !i64_1024
    %7 = tile.iota axis=0 : !i64_1024
    %8 = tile.map add(%n_start, %7) : !i64_1024
    %9 = tile.map floordiv(%8, %c8) : !i64_1024
    %10 = tile.map lt(%9, %N_1) : !tile.tile<bool[1024], "r4 t128:1 r2">
    %x_tile = tile.load %x, %zero_f32 starts(%6) steps(%c1) lengths(%n_length) mask(%10) axes=[-1] vector=1 : !tile.tile<f32[1024], "r4 t128:1 r2">
    %11 = tile.iota axis=0 : !i64_1024
    %12 = tile.map add(%n_start, %11) : !i64_1024
    %13 = tile.map floordiv(%12, %N_1) : !i64_1024
    %14 = tile.map lt(%13, %N_1) : !tile.tile<bool[1024], "r4 t128:1 r2">
    %x_tile_1 = tile.load %x, %zero_f32 starts(%13) steps(%c1) lengths(%n_length) mask(%14) axes=[-1] vector=1 : !tile.tile<f32[1024], "r4 t128:1 r2">
    %15 = tile.map add(%x_tile, %x_tile_1) : !tile.tile<f32[1024], "r4 t128:1 r2">
    tile.store %y, %15 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4
  }
  func.return
}

// -----

// Those of a tensor of 5 billion elements keep 64.
// CHECK-LABEL: func.func @large(
// CHECK:       tile.map shr({{.*}} : !tile.tile<i64[
// CHECK:       tile.map udiv({{.*}} : !tile.tile<i64[
!i64_1024 = !tile.tile<i64[1024], "r4 t128:1 r2">
func.func @large(%x: !tile.tensor<f32["N"] unit 0 align 16>, %y: !tile.tensor<f32["N"] unit 0 align 16>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %c8 = tile.constant value="8" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c1024 = tile.constant value="1024" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %N_1 = tile.assume %N low=268435457 high=1099511627776 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  %1 = tile.map min(%0, %most_blocks) : i64
  tile.stage blocks(%1) label="large" warps=4 {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %2 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %3 = %2 to %0 step %blocks : i64 {
      %n = tile.map min(%3, %0) : i64
      %4 = tile.map mul(%n, %c1024) : i64
      %n_start = tile.assume %4 low=0 high=1099511627776 divisor=1 : i64
      %5 = tile.map add(%n_start, %c1024) : i64
      %n_stop = tile.map min(%5, %N_1) : i64
      %6 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %6 low=1 high=1024 divisor=1 : i64
      %7 = tile.iota axis=0 : !i64_1024
      %8 = tile.map add(%n_start, %7) : !i64_1024
      %9 = tile.map floordiv(%8, %c8) : !i64_1024
      %10 = tile.iota axis=0 : !i64_1024
      %11 = tile.map add(%n_start, %10) : !i64_1024
      %12 = tile.map floordiv(%11, %c8) : !i64_1024
      %13 = tile.map lt(%12, %N_1) : !tile.tile<bool[1024], "r4 t128:1 r2">
      %x_tile = tile.load %x, %zero_f32 starts(%9) steps(%c1) lengths(%n_length) mask(%13) axes=[-1] vector=1 : !tile.tile<f32[1024], "r4 t128:1 r2">
      %14 = tile.iota axis=0 : !i64_1024
      %15 = tile.map add(%n_start, %14) : !i64_1024
      %16 = tile.map floordiv(%15, %N_1) : !i64_1024
      %17 = tile.constant value="1" : !tile.tile<bool[1024], "r4 t128:1 r2">
      %x_tile_1 = tile.load %x, %zero_f32 starts(%16) steps(%c1) lengths(%n_length) mask(%17) axes=[-1] vector=1 : !tile.tile<f32[1024], "r4 t128:1 r2">
      %18 = tile.map add(%x_tile, %x_tile_1) : !tile.tile<f32[1024], "r4 t128:1 r2">
      tile.store %y, %18 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] vector=4
    } {grid}
  }
  func.return
}
