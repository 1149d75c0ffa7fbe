// RUN: tilec opt %s -p expand-narrow-casts | filecheck %s

// sm_80 has no cast to fp8, so arithmetic does the rounding.
// CHECK-LABEL: func.func @emulated(
// CHECK:       tile.load %x
// CHECK:       tile.map cast({{.*}}) : !tile.tile<f32[
// CHECK:       tile.map add({{.*}}) : !tile.tile<f32[
// CHECK-NOT:   tile.map cast({{.*}}) : !tile.tile<f8e4m3[
// CHECK:       tile.map bitcast({{.*}}) : !tile.tile<f8e4m3[
func.func @emulated(%x: !tile.tensor<f8e5m2["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f8e4m3["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_80"} {
  %zero_f8E5M2 = tile.constant value="0.0" : f8E5M2
  %c1 = tile.constant value="1" : i64
  %c1024 = tile.constant value="1024" : i64
  %c0 = tile.constant value="0" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  %1 = tile.map max(%0, %c0) : i64
  %2 = tile.map min(%1, %most_blocks) : i64
  %3 = tile.map mul(%2, %c1) : i64
  tile.stage blocks(%3) label="emulated" warps=4 {
    %block = sm.query what="block" : i64
    %4 = tile.map max(%0, %c0) : i64
    %n = tile.map min(%block, %4) : i64
    %5 = tile.map mul(%n, %c1024) : i64
    %n_start = tile.assume %5 low=0 high=268435456 divisor=1 : i64
    %6 = tile.map add(%n_start, %c1024) : i64
    %n_stop = tile.map min(%6, %N_1) : i64
    %7 = tile.map sub(%n_stop, %n_start) : i64
    %n_length = tile.assume %7 low=1 high=1024 divisor=1 : i64
    %x_tile = tile.load %x, %zero_f8E5M2 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] : !tile.tile<f8e5m2[1024]>
    %8 = tile.map cast(%x_tile) : !tile.tile<f8e4m3[1024]>
    tile.store %y, %8 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0]
  }
  func.return
}

// -----

// sm_90a has the instruction, and the cast stays.
// CHECK-LABEL: func.func @native(
// CHECK:       tile.load %x
// CHECK-NOT:   bitcast
// CHECK:       tile.map cast({{.*}}) : !tile.tile<f8e4m3[
func.func @native(%x: !tile.tensor<f8e5m2["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f8e4m3["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %zero_f8E5M2 = tile.constant value="0.0" : f8E5M2
  %c1 = tile.constant value="1" : i64
  %c1024 = tile.constant value="1024" : i64
  %c0 = tile.constant value="0" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c1024) : i64
  %1 = tile.map max(%0, %c0) : i64
  %2 = tile.map min(%1, %most_blocks) : i64
  %3 = tile.map mul(%2, %c1) : i64
  tile.stage blocks(%3) label="native" warps=4 {
    %block = sm.query what="block" : i64
    %4 = tile.map max(%0, %c0) : i64
    %n = tile.map min(%block, %4) : i64
    %5 = tile.map mul(%n, %c1024) : i64
    %n_start = tile.assume %5 low=0 high=268435456 divisor=1 : i64
    %6 = tile.map add(%n_start, %c1024) : i64
    %n_stop = tile.map min(%6, %N_1) : i64
    %7 = tile.map sub(%n_stop, %n_start) : i64
    %n_length = tile.assume %7 low=1 high=1024 divisor=1 : i64
    %x_tile = tile.load %x, %zero_f8E5M2 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0] : !tile.tile<f8e5m2[1024]>
    %8 = tile.map cast(%x_tile) : !tile.tile<f8e4m3[1024]>
    tile.store %y, %8 starts(%n_start) steps(%c1) lengths(%n_length) axes=[0]
  }
  func.return
}
