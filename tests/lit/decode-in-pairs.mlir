// RUN: tilec opt %s -p decode-in-pairs | filecheck %s

// Each word is loaded once. With a bf16 scale no f32 is left; with an f32 scale the product needs it.
// CHECK-LABEL: func.func @nibbles(
// CHECK:       %[[WORDS:.*]] = tile.load %w, {{.*}} axes=[0, 1] : !tile.tile<i32[64, 8]>
// CHECK:       %[[EACH:.*]] = tile.repeat %[[WORDS]] axis=1 times=8
// CHECK:       %[[BIASED:.*]] = tile.map field(%[[EACH]], %amounts, {{.*}}nibbles
// CHECK:       %[[BIAS:.*]] = tile.constant value="136.0" : bf16
// CHECK-NEXT:  %[[WHOLE:.*]] = tile.map sub(%[[BIASED]], %[[BIAS]]) : !tile.tile<bf16[64, 64]>
// CHECK-NEXT:  %[[LEFT:.*]] = tile.map mul(%[[WHOLE]], %narrow) : !tile.tile<bf16[64, 64]>
// CHECK-NEXT:  tile.dot %[[LEFT]],
// CHECK:       %[[PAIRS:.*]] = tile.map sub({{.*}} : !tile.tile<bf16[64, 64]>
// CHECK-NEXT:  %[[WIDE:.*]] = tile.map cast(%[[PAIRS]]) : !tile.tile<f32[64, 64]>
// CHECK-NEXT:  tile.map mul(%[[WIDE]], %wide) : !tile.tile<f32[64, 64]>
func.func @nibbles(%w: !tile.tensor<i32[64, 16] unit 1 align 16 mappable>, %x: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %narrow: bf16, %wide: f32) attributes {names = ["w", "x", "y", "narrow", "wide"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c4 = tile.constant value="4" : i64
  %c8 = tile.constant value="8" : i64
  %c64 = tile.constant value="64" : i64
  %zero = tile.constant value="0" : i32
  %eight = tile.constant value="8" : i32
  %mask = tile.constant value="15" : i32
  %zero_bf16 = tile.constant value="0.0" : bf16
  tile.stage label="nibbles" warps=4 resident=1 {
    %places = tile.iota axis=1 : !tile.tile<i64[1, 64]>
    %k = tile.map add(%c64, %places) : !tile.tile<i64[1, 64]>
    %columns = tile.map floordiv(%k, %c8) : !tile.tile<i64[1, 64]>
    %words = tile.load %w, %zero starts(%c0, %columns) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, -1] : !tile.tile<i32[64, 64]>
    %within = tile.map mod(%k, %c8) : !tile.tile<i64[1, 64]>
    %bits = tile.map mul(%within, %c4) : !tile.tile<i64[1, 64]>
    %amounts = tile.map cast(%bits) : !tile.tile<i32[1, 64]>
    %shifted = tile.map shr(%words, %amounts) : !tile.tile<i32[64, 64]>
    %codes = tile.map and(%shifted, %mask) : !tile.tile<i32[64, 64]>
    %centred = tile.map sub(%codes, %eight) : !tile.tile<i32[64, 64]>
    %floats = tile.map cast(%centred) : !tile.tile<f32[64, 64]>
    %right = tile.load %x, %zero_bf16 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %scale = tile.map cast(%narrow) : f32
    %scaled = tile.map mul(%floats, %scale) : !tile.tile<f32[64, 64]>
    %left = tile.map cast(%scaled) : !tile.tile<bf16[64, 64]>
    %first = tile.dot %left, %right unit="wgmma" : !tile.tile<f32[64, 64]>
    %finer = tile.map mul(%floats, %wide) : !tile.tile<f32[64, 64]>
    %other = tile.map cast(%finer) : !tile.tile<bf16[64, 64]>
    %both = tile.dot %other, %right addend(%first) unit="wgmma" : !tile.tile<f32[64, 64]>
    tile.store %y, %both starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}
