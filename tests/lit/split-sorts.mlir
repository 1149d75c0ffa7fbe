// RUN: tilec opt %s -p split-sorts | filecheck %s

// CHECK-LABEL: func.func @long(
// CHECK:       [[KEYS:%\w+]] = tile.temp label="sorted" : !tile.tensor<f16[2, 1, 100000]
// CHECK:       tile.grid
// CHECK:       tile.store [[KEYS]]
// CHECK:       scf.for
// CHECK:       tile.stage
// CHECK:       tile.tally
// CHECK:       tile.stage
// CHECK:       tile.scan
// CHECK:       tile.stage
// CHECK:       tile.tally
// CHECK:       tile.permute
// CHECK:       tile.stage
// CHECK:       tile.grid
// CHECK:       tile.load [[KEYS]]
// CHECK-NOT:   tile.sort
func.func @long(%x: !tile.tensor<f16[100000] unit 0 align 16>) attributes {names = ["x"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0.0" : f16
  tile.stage label="long" {
    %row = tile.load %x, %zero starts(%c0) steps(%c1) axes=[0] : !tile.tile<f16[100000]>
    %values, %at = tile.sort %row axis=0 descending=0 : !tile.tile<f16[100000]>, !tile.tile<i64[100000]>
    tile.store %x, %values starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}

// Only the first 32 are looked at, so 32 groups of 16 are read again.
// CHECK-LABEL: func.func @top(
// CHECK:       [[BEST:%\w+]] = tile.temp label="best" : !tile.tensor<u32[1, 2048]
// CHECK:       tile.grid
// CHECK:       tile.reduce {{.*}} kind="max" axis=1 : !tile.tile<f32[256, 1]>
// CHECK:       tile.store [[BEST]]
// CHECK:       tile.stage
// CHECK:       tile.load [[BEST]]
// CHECK:       tile.load %x{{.*}} : !tile.tile<f32[512]>
// CHECK:       tile.sort {{.*}} : !tile.tile<u32[512]>
func.func @top(%x: !tile.tensor<f32[32768] unit 0 align 16>, %y: !tile.tensor<i64[32] unit 0 align 16>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0.0" : f32
  tile.stage label="top" {
    %row = tile.load %x, %zero starts(%c0) steps(%c1) axes=[0] : !tile.tile<f32[32768]>
    %values, %at = tile.sort %row axis=0 descending=1 : !tile.tile<f32[32768]>, !tile.tile<i64[32768]>
    %first = tile.load %at, %c0 starts(%c0) steps(%c1) axes=[0] : !tile.tile<i64[32]>
    tile.store %y, %first starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}
