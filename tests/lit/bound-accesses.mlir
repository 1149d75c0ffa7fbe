// RUN: tilec opt %s -p bound-accesses | filecheck %s

// A range that may start below 0 needs a mask; one that can only run over, a shorter length.
// CHECK-LABEL: func.func @neighbours(
// CHECK:       tile.load %x, {{.*}} mask(
// CHECK:       %[[LEFT:.*]] = tile.map min(
// CHECK-NEXT:  tile.load %x, {{.*}} lengths(%[[LEFT]]) axes
// Indexing a tile goes through shared memory.
// CHECK:       sm.to_shared
// CHECK:       sm.from_shared {{.*}} indices(
func.func @neighbours(%x: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c1 = tile.constant value="1" : i64
  %c1024 = tile.constant value="1024" : i64
  %c0 = tile.constant value="0" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  %1 = tile.map max(%0, %c0) : i64
  %2 = tile.map min(%1, %most_blocks) : i64
  %3 = tile.map mul(%2, %c1) : i64
  tile.stage blocks(%3) label="neighbours" warps=4 {
    %block = sm.query what="block" : i64
    %4 = tile.map max(%0, %c0) : i64
    %n = tile.map min(%block, %4) : i64
    %5 = tile.map mul(%n, %c1024) : i64
    %n_start = tile.assume %5 low=0 high=268435456 divisor=1 : i64
    %6 = tile.map add(%n_start, %c1024) : i64
    %n_stop = tile.map min(%6, %N_1) : i64
    %7 = tile.map sub(%n_stop, %n_start) : i64
    %n_length = tile.assume %7 low=1 high=1024 divisor=1 : i64
    %8 = tile.map sub(%n_start, %c1) : i64
    %x_tile = tile.load %x, %zero_f32 starts(%8) steps(%c1) lengths(%n_length) axes=[0] : !tile.tile<f32[1024]>
    %9 = tile.map add(%n_start, %c1) : i64
    %x_tile_1 = tile.load %x, %zero_f32 starts(%9) steps(%c1) lengths(%n_length) axes=[0] : !tile.tile<f32[1024]>
    %both = tile.map add(%x_tile, %x_tile_1) : !tile.tile<f32[1024]>
    %10 = tile.map sub(%n_length, %c1) : i64
    %11 = tile.iota axis=0 : !tile.tile<i64[1024]>
    %12 = tile.map add(%n_start, %11) : !tile.tile<i64[1024]>
    %13 = tile.map sub(%12, %n_start) : !tile.tile<i64[1024]>
    %14 = tile.map sub(%10, %13) : !tile.tile<i64[1024]>
    %15 = tile.map lt(%14, %n_length) : !tile.tile<bool[1024]>
    %both_tile = tile.load %both, %zero_f32 starts(%14) steps(%c1) lengths(%n_length) mask(%15) axes=[-1] : !tile.tile<f32[1024]>
    tile.store %y, %both_tile starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] inside=[0]
  }
  func.return
}

// -----

// One row of a tile is taken where the tile is.
// CHECK-LABEL: func.func @one_row(
// CHECK-NOT:   sm.to_shared
// CHECK:       sm.slice {{.*}} axis=0 : !tile.tile<f32[1, 128]>
func.func @one_row(%x: !tile.tensor<f32[8, 128] unit 1 align 16 mappable>, %r: !tile.tensor<i64[1] unit 0 align 16 mappable>, %y: !tile.tensor<f32[128] unit 0 align 16 mappable>) attributes {names = ["x", "r", "y"], target = "sm_90a"} {
  %0 = tile.constant value="0.0" : f32
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0" : i64
  %3 = tile.constant value="128" : i64
  %4 = tile.constant value="8" : i64
  %5 = tile.constant value="1" : i64
  tile.stage blocks(%5) label="one_row" warps=4 {
    sm.await_launch
    %6 = tile.load %x, %0 starts(%2, %2) steps(%1, %1) lengths(%4, %3) axes=[0, 1] : !tile.tile<f32[8, 128]>
    %7 = tile.load %r, %2 starts(%2) steps(%1) axes=[-1] : i64
    %8 = tile.load %6, %0 starts(%7, %2) steps(%1, %1) lengths(%3) axes=[-1, 0] : !tile.tile<f32[128]>
    tile.store %y, %8 starts(%2) steps(%1) lengths(%3) axes=[0]
  }
  func.return
}
