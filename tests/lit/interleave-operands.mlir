// RUN: tilec opt %s -p interleave-operands | filecheck %s

// Both operands are decoded in registers, so both take the same order along K.
// CHECK-LABEL: func.func @both_decoded(
// CHECK:       tile.load %a,
// CHECK:       %[[A_SPLIT:.*]] = tile.reshape {{.*}} : !tile.tile<bf16[64, 2, 4, 4, 2]>
// CHECK-NEXT:  %[[A_SWAPPED:.*]] = tile.view %[[A_SPLIT]] axes=[0, 1, 3, 2, 4]
// CHECK-NEXT:  %[[A:.*]] = tile.reshape %[[A_SWAPPED]] : !tile.tile<bf16[64, 64]>
// CHECK:       tile.load %b,
// CHECK:       %[[B_SPLIT:.*]] = tile.reshape {{.*}} : !tile.tile<bf16[64, 2, 4, 4, 2]>
// CHECK-NEXT:  %[[B_SWAPPED:.*]] = tile.view %[[B_SPLIT]] axes=[0, 1, 3, 2, 4]
// CHECK-NEXT:  %[[B:.*]] = tile.reshape %[[B_SWAPPED]] : !tile.tile<bf16[64, 64]>
// CHECK:       %[[TURNED:.*]] = tile.view %[[B]] axes=[1, 0]
// CHECK-NEXT:  tile.dot %[[A]], %[[TURNED]]
func.func @both_decoded(%a: !tile.tensor<i8[64, 64] unit 1 align 16 mappable>, %b: !tile.tensor<i8[64, 64] unit 1 align 16 mappable>, %c: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_i8 = tile.constant value="0" : i8
  %c64 = tile.constant value="64" : i64
  tile.stage label="both_decoded" warps=4 resident=1 {
    %0 = tile.map max(%c64, %c0) : i64
    %a_tile = tile.load %a, %zero_i8 starts(%c0, %c0) steps(%c1, %c1) lengths(%0, %0) axes=[0, 1] : !tile.tile<i8[64, 64]>
    %1 = tile.map cast(%a_tile) : !tile.tile<bf16[64, 64]>
    %b_tile = tile.load %b, %zero_i8 starts(%c0, %c0) steps(%c1, %c1) lengths(%0, %0) axes=[0, 1] : !tile.tile<i8[64, 64]>
    %2 = tile.map cast(%b_tile) : !tile.tile<bf16[64, 64]>
    %3 = tile.view %2 axes=[1, 0] : !tile.tile<bf16[64, 64]>
    %4 = tile.dot %1, %3 unit="wgmma" : !tile.tile<f32[64, 64]>
    %5 = tile.map cast(%4) : !tile.tile<bf16[64, 64]>
    tile.store %c, %5 starts(%c0, %c0) steps(%c1, %c1) lengths(%0, %0) axes=[0, 1]
  }
  func.return
}

// -----

// TMA brings the right operand, in its own order.
// CHECK-LABEL: func.func @one_decoded(
// CHECK-NOT:   tile.reshape
func.func @one_decoded(%a: !tile.tensor<i8[64, 64] unit 1 align 16 mappable>, %b: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %c: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %zero_bf16 = tile.constant value="0.0" : bf16
  %zero_i8 = tile.constant value="0" : i8
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %c64 = tile.constant value="64" : i64
  tile.stage label="one_decoded" warps=4 resident=1 {
    %0 = tile.map max(%c64, %c0) : i64
    %a_tile = tile.load %a, %zero_i8 starts(%c0, %c0) steps(%c1, %c1) lengths(%0, %0) axes=[0, 1] : !tile.tile<i8[64, 64]>
    %1 = tile.map cast(%a_tile) : !tile.tile<bf16[64, 64]>
    %b_tile = tile.load %b, %zero_bf16 starts(%c0, %c0) steps(%c1, %c1) lengths(%0, %0) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %2 = tile.view %b_tile axes=[1, 0] : !tile.tile<bf16[64, 64]>
    %3 = tile.dot %1, %2 unit="wgmma" : !tile.tile<f32[64, 64]>
    %4 = tile.map cast(%3) : !tile.tile<bf16[64, 64]>
    tile.store %c, %4 starts(%c0, %c0) steps(%c1, %c1) lengths(%0, %0) axes=[0, 1]
  }
  func.return
}
