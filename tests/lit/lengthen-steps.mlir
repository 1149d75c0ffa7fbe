// RUN: tilec opt %s -p lengthen-steps | filecheck %s

// Eight groups of 32 take two trips. Four rows of scales are loaded at once, and each is repeated.
// CHECK-LABEL: func.func @groups(
// CHECK:       scf.for
// CHECK:       tile.load %x, {{.*}} : !tile.tile<bf16[16, 128]>
// CHECK:       tile.load %w, {{.*}} : !tile.tile<i8[128, 64]>
// CHECK:       %[[SCALES:.*]] = tile.load %s, {{.*}} : !tile.tile<f32[4, {{.*}}64]>
// CHECK:       regroups = "repeat"} : !tile.tile<f32[128, 64]>
// CHECK:       tile.dot
// CHECK-NOT:   tile.dot
func.func @groups(%x: !tile.tensor<bf16[16, 256] unit 1 align 16 mappable>, %w: !tile.tensor<i8[256, 64] unit 1 align 16 mappable>, %s: !tile.tensor<f32[8, 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32[16, 64] unit 1 align 16 mappable>) attributes {names = ["x", "w", "s", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c8 = tile.constant value="8" : i64
  %c32 = tile.constant value="32" : i64
  %zero_i8 = tile.constant value="0" : i8
  %zero_bf16 = tile.constant value="0.0" : bf16
  %zero = tile.constant value="0.0" : f32
  tile.stage label="groups" {
    %zeros = tile.constant value="0.0" : !tile.tile<f32[16, 64]>
    %total = scf.for %g = %c0 to %c8 step %c1 iter_args(%sum = %zeros) -> (!tile.tile<f32[16, 64]>) : i64 {
      %k = tile.map mul(%g, %c32) : i64
      %left = tile.load %x, %zero_bf16 starts(%c0, %k) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[16, 32]>
      %codes = tile.load %w, %zero_i8 starts(%k, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<i8[32, 64]>
      %scales = tile.load %s, %zero starts(%g, %c0) steps(%c1, %c1) axes=[-1, 1] : !tile.tile<f32[1, 64]>
      %floats = tile.map cast(%codes) : !tile.tile<f32[32, 64]>
      %scaled = tile.map mul(%floats, %scales) : !tile.tile<f32[32, 64]>
      %right = tile.map cast(%scaled) : !tile.tile<bf16[32, 64]>
      %next = tile.dot %left, %right addend(%sum) : !tile.tile<f32[16, 64]>
      scf.yield %next : !tile.tile<f32[16, 64]>
    }
    tile.store %y, %total starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}
