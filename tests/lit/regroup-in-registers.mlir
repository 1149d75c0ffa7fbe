// RUN: tilec opt %s -p regroup-in-registers | filecheck %s

// The gathers that stand for a repeat and a reshape become operations on registers.
// CHECK-LABEL: func.func @powers_of_two(
// CHECK:       tile.repack {{.*}} : !tile.tile<f4e2m1[4096]>
// CHECK-NOT:   regroups
// CHECK:       tile.repeat {{.*}} axis=0 times=16 : !tile.tile<f32[4096]>
// CHECK-NOT:   regroups
// CHECK:       tile.reshape {{.*}} : !tile.tile<f32[64, 64]>
// CHECK-NOT:   regroups
func.func @powers_of_two(%x: !tile.tensor<u8[2048] unit 0 align 16 mappable>, %scales: !tile.tensor<f32[256] unit 0 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["x", "scales", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_ui8 = tile.constant value="0" : ui8
  %zero_f32 = tile.constant value="0.0" : f32
  %c16 = tile.constant value="16" : i64
  %c64 = tile.constant value="64" : i64
  tile.stage label="powers_of_two" warps=4 sizes=#tile.extents<> padded=#tile.extents<2048 = 2048, 4096 = 4096, 256 = 256, 64 = 64> {
    %x_tile = tile.load %x, %zero_ui8 starts(%c0) steps(%c1) axes=[0] : !tile.tile<u8[2048]>
    %0 = tile.repack %x_tile : !tile.tile<f4e2m1[4096]>
    %scales_tile = tile.load %scales, %zero_f32 starts(%c0) steps(%c1) axes=[0] : !tile.tile<f32[256]>
    %1 = tile.iota axis=0 : !tile.tile<i64[4096]>
    %2 = tile.map floordiv(%1, %c16) : !tile.tile<i64[4096]>
    %3 = tile.load %scales_tile, %zero_f32 starts(%2) steps(%c1) axes=[-1] attributes {regroups = "repeat"} : !tile.tile<f32[4096]>
    %4 = tile.map cast(%0) : !tile.tile<f32[4096]>
    %5 = tile.map mul(%4, %3) : !tile.tile<f32[4096]>
    %6 = tile.iota axis=0 : !tile.tile<i64[64, 1]>
    %7 = tile.iota axis=1 : !tile.tile<i64[1, 64]>
    %8 = tile.map mul(%c64, %6) : !tile.tile<i64[64, 1]>
    %9 = tile.map add(%7, %8) : !tile.tile<i64[64, 64]>
    %10 = tile.load %5, %zero_f32 starts(%9) steps(%c1) axes=[-1] attributes {regroups = "reshape"} : !tile.tile<f32[64, 64]>
    tile.store %y, %10 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}

// -----

// Padded extents do not line up, so the gather stays.
// CHECK-LABEL: func.func @padded(
// CHECK-NOT:   tile.repeat
// CHECK:       tile.load {{.*}}regroups = "repeat"
func.func @padded(%x: !tile.tensor<f32[5] unit 0 align 16 mappable>, %y: !tile.tensor<f32[15] unit 0 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c3 = tile.constant value="3" : i64
  tile.stage label="padded" warps=1 sizes=#tile.extents<> padded=#tile.extents<5 = 8, 15 = 16> {
    %x_tile = tile.load %x, %zero_f32 starts(%c0) steps(%c1) axes=[0] : !tile.tile<f32[5]>
    %0 = tile.iota axis=0 : !tile.tile<i64[15]>
    %1 = tile.map floordiv(%0, %c3) : !tile.tile<i64[15]>
    %2 = tile.load %x_tile, %zero_f32 starts(%1) steps(%c1) axes=[-1] attributes {regroups = "repeat"} : !tile.tile<f32[15]>
    tile.store %y, %2 starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}
