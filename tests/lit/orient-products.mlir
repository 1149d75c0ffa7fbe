// RUN: tilec opt %s -p orient-products | filecheck %s

// The scores are computed with the keys as rows, so that they enter the next product as they are.
// CHECK-LABEL: func.func @key_gradient(
// CHECK:       %[[Q:.*]] = tile.load %q
// CHECK:       %[[K:.*]] = tile.load %k
// CHECK:       %[[QT:.*]] = tile.view %[[Q]] axes=[1, 0]
// CHECK:       tile.dot %[[K]], %[[QT]] : !tile.tile<f32[128, 64]>
// CHECK:       tile.view {{.*}} axes=[-1, 0]
// CHECK:       %[[P:.*]] = tile.map cast
// CHECK-NEXT:  tile.dot %[[P]], %[[Q]]
func.func @key_gradient(%q: !tile.tensor<bf16[64, 32] unit 1 align 16 mappable>, %k: !tile.tensor<bf16[128, 32] unit 1 align 16 mappable>, %lse: !tile.tensor<f32[64] unit 0 align 16 mappable>, %dv: !tile.tensor<f32[128, 32] unit 1 align 16 mappable>) attributes {names = ["q", "k", "lse", "dv"], target = "sm_90a"} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="0" : i64
  %2 = tile.constant value="0.0" : bf16
  %3 = tile.constant value="0.0" : f32
  %4 = tile.constant value="1.4426950408889634" : f32
  tile.stage label="key_gradient" {
    tile.grid %0 {
    ^bb0(%i: i64):
      %5 = tile.load %q, %2 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<bf16[64, 32]>
      %6 = tile.load %k, %2 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<bf16[128, 32]>
      %7 = tile.view %6 axes=[1, 0] : !tile.tile<bf16[32, 128]>
      %8 = tile.dot %5, %7 : !tile.tile<f32[64, 128]>
      %9 = tile.load %lse, %3 starts(%1) steps(%0) axes=[0] : !tile.tile<f32[64]>
      %10 = tile.view %9 axes=[0, -1] : !tile.tile<f32[64, 1]>
      %11 = tile.map sub(%8, %10) : !tile.tile<f32[64, 128]>
      %12 = tile.map mul(%11, %4) : !tile.tile<f32[64, 128]>
      %p = tile.map exp2(%12) : !tile.tile<f32[64, 128]>
      %13 = tile.map cast(%p) : !tile.tile<bf16[64, 128]>
      %14 = tile.view %13 axes=[1, 0] : !tile.tile<bf16[128, 64]>
      %15 = tile.dot %14, %5 : !tile.tile<f32[128, 32]>
      tile.store %dv, %15 starts(%1, %1) steps(%0, %0) axes=[0, 1]
    }
  }
  func.return
}

// -----

// One use wants each orientation, so nothing is gained.
// CHECK-LABEL: func.func @both_ways(
// CHECK:       tile.dot {{.*}} : !tile.tile<f32[64, 128]>
// CHECK:       tile.view %p axes=[1, 0]
func.func @both_ways(%q: !tile.tensor<bf16[64, 32] unit 1 align 16 mappable>, %k: !tile.tensor<bf16[128, 32] unit 1 align 16 mappable>, %dv: !tile.tensor<f32[128, 32] unit 1 align 16 mappable>, %dq: !tile.tensor<f32[64, 32] unit 1 align 16 mappable>) attributes {names = ["q", "k", "dv", "dq"], target = "sm_90a"} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="0" : i64
  %2 = tile.constant value="0.0" : bf16
  %3 = tile.constant value="1.4426950408889634" : f32
  tile.stage label="both_ways" {
    tile.grid %0 {
    ^bb0(%i: i64):
      %4 = tile.load %q, %2 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<bf16[64, 32]>
      %5 = tile.load %k, %2 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<bf16[128, 32]>
      %6 = tile.view %5 axes=[1, 0] : !tile.tile<bf16[32, 128]>
      %7 = tile.dot %4, %6 : !tile.tile<f32[64, 128]>
      %8 = tile.map mul(%7, %3) : !tile.tile<f32[64, 128]>
      %9 = tile.map exp2(%8) : !tile.tile<f32[64, 128]>
      %p = tile.map cast(%9) : !tile.tile<bf16[64, 128]>
      %10 = tile.view %p axes=[1, 0] : !tile.tile<bf16[128, 64]>
      %11 = tile.dot %10, %4 : !tile.tile<f32[128, 32]>
      tile.store %dv, %11 starts(%1, %1) steps(%0, %0) axes=[0, 1]
      %12 = tile.dot %p, %5 : !tile.tile<f32[64, 32]>
      tile.store %dq, %12 starts(%1, %1) steps(%0, %0) axes=[0, 1]
    }
  }
  func.return
}

// -----

// A tile that is also multiplied as it is becomes the right operand, and the scaling stays with the product.
// CHECK-LABEL: func.func @right_operand(
// CHECK:       %[[KT:.*]] = tile.view %keys axes=[1, 0]
// CHECK:       %[[TURNED:.*]] = tile.dot %[[KT]], %ds : !tile.tile<f32[128, 64]>
// CHECK-NEXT:  %[[SCALED:.*]] = tile.map mul(%[[TURNED]],
// CHECK-NEXT:  tile.view %[[SCALED]] axes=[1, 0]
func.func @right_operand(%k: !tile.tensor<bf16[128, 128] unit 1 align 16 mappable>, %s: !tile.tensor<f32[128, 64] unit 1 align 16 mappable>, %dk: !tile.tensor<f32[128, 128] unit 1 align 16 mappable>, %dq: !tile.tensor<f32[64, 128] unit 1 align 16 mappable>) attributes {names = ["k", "s", "dk", "dq"], target = "sm_90a"} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="0" : i64
  %2 = tile.constant value="0.0" : bf16
  %3 = tile.constant value="0.3" : f32
  tile.stage label="right_operand" {
    tile.grid %0 {
    ^bb0(%i: i64):
      %keys = tile.load %k, %2 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<bf16[128, 128]>
      %4 = tile.load %k, %2 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<bf16[64, 128]>
      %5 = tile.load %s, %3 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<f32[128, 64]>
      %6 = tile.map exp2(%5) : !tile.tile<f32[128, 64]>
      %ds = tile.map cast(%6) : !tile.tile<bf16[128, 64]>
      %7 = tile.dot %ds, %4 : !tile.tile<f32[128, 128]>
      tile.store %dk, %7 starts(%1, %1) steps(%0, %0) axes=[0, 1]
      %8 = tile.view %ds axes=[1, 0] : !tile.tile<bf16[64, 128]>
      %9 = tile.dot %8, %keys : !tile.tile<f32[64, 128]>
      %10 = tile.map mul(%9, %3) : !tile.tile<f32[64, 128]>
      tile.store %dq, %10 starts(%1, %1) steps(%0, %0) axes=[0, 1]
    }
  }
  func.return
}

// -----

// But not if its result is added to another matrix of the trip.
// CHECK-LABEL: func.func @added(
// CHECK-NOT:   tile.dot {{.*}} : !tile.tile<f32[128, 64]>
// CHECK:       tile.store
func.func @added(%k: !tile.tensor<bf16[64, 128] unit 1 align 16 mappable>, %s: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %dk: !tile.tensor<f32[64, 128] unit 1 align 16 mappable>) attributes {names = ["k", "s", "dk"]} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="0" : i64
  %2 = tile.constant value="0.0" : bf16
  %3 = tile.constant value="0.3" : f32
  tile.stage label="added" {
    tile.grid %0 {
    ^bb0(%i: i64):
      %keys = tile.load %k, %2 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<bf16[64, 128]>
      %5 = tile.load %s, %3 starts(%1, %1) steps(%0, %0) axes=[0, 1] : !tile.tile<f32[64, 64]>
      %6 = tile.map exp2(%5) : !tile.tile<f32[64, 64]>
      %ds = tile.map cast(%6) : !tile.tile<bf16[64, 64]>
      %7 = tile.dot %ds, %keys : !tile.tile<f32[64, 128]>
      %8 = tile.view %ds axes=[1, 0] : !tile.tile<bf16[64, 64]>
      %9 = tile.dot %8, %keys : !tile.tile<f32[64, 128]>
      %10 = tile.map sub(%7, %9) : !tile.tile<f32[64, 128]>
      tile.store %dk, %10 starts(%1, %1) steps(%0, %0) axes=[0, 1]
    }
  }
  func.return
}
