// RUN: tilec opt %s -p orient-decodes | filecheck %s

// The weights keep their axes, and all else turns. Their decoding moves below the other load.
// CHECK-LABEL: func.func @weights(
// CHECK:       %[[CODES:.*]] = tile.load %w, {{.*}} axes=[0, 1] : !tile.tile<i8[64, 128]>
// CHECK:       %[[X:.*]] = tile.load %x, {{.*}} axes=[1, 0] : !tile.tile<bf16[64, 16]>
// CHECK-NEXT:  %[[DECODED:.*]] = tile.map cast(%[[CODES]])
// CHECK-NEXT:  %[[TURNED:.*]] = tile.view %[[DECODED]] axes=[1, 0]
// CHECK-NEXT:  tile.dot %[[TURNED]], %[[X]] {{.*}}swapped{{.*}} : !tile.tile<f32[128, 16]>
// CHECK:       tile.store %y, {{.*}} axes=[1, 0]
func.func @weights(%x: !tile.tensor<bf16[16, 256] unit 1 align 16 mappable>, %w: !tile.tensor<i8[256, 128] unit 1 align 16 mappable>, %y: !tile.tensor<f32[16, 128] unit 1 align 16 mappable>) attributes {names = ["x", "w", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  %c256 = tile.constant value="256" : i64
  %zero_i8 = tile.constant value="0" : i8
  %zero_bf16 = tile.constant value="0.0" : bf16
  tile.stage label="weights" {
    %zeros = tile.constant value="0.0" : !tile.tile<f32[16, 128]>
    %sum = scf.for %k = %c0 to %c256 step %c64 iter_args(%acc = %zeros) -> (!tile.tile<f32[16, 128]>) : i64 {
      %codes = tile.load %w, %zero_i8 starts(%k, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<i8[64, 128]>
      %right = tile.map cast(%codes) : !tile.tile<bf16[64, 128]>
      %left = tile.load %x, %zero_bf16 starts(%c0, %k) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[16, 64]>
      %next = tile.dot %left, %right addend(%acc) : !tile.tile<f32[16, 128]>
      scf.yield %next : !tile.tile<f32[16, 128]>
    }
    tile.store %y, %sum starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}
