// RUN: tilec opt %s -p collapse-loops | filecheck %s

// A loop over taps around a loop over K becomes one main loop.
// CHECK-LABEL: func.func @taps(
// CHECK:       scf.for {{.*}} iter_args
// CHECK:       tile.map udiv
// CHECK-NOT:   scf.for
// CHECK:       tile.dot
func.func @taps(%a: !tile.tensor<bf16[3, 64, "K"] unit 2 align 16 mappable>, %b: !tile.tensor<bf16[3, "K", 64] unit 2 align 16 mappable>, %c: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %K: i64) attributes {names = ["a", "b", "c", "K"], target = "sm_90a"} {
  %c3 = tile.constant value="3" : i64
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c64 = tile.constant value="64" : i64
  %c4 = tile.constant value="4" : i64
  %K_1 = tile.assume %K low=256 high=256 divisor=16 : i64
  tile.stage blocks(%c1) label="taps" warps=4 resident=1 {
    %acc = tile.constant value="0.0" : !tile.tile<f32[64, 64]>
    %acc_1 = scf.for %r = %c0 to %c3 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[64, 64]>) : i64 {
      %acc_3 = scf.for %k = %c0 to %c4 step %c1 iter_args(%acc_4 = %acc_2) -> (!tile.tile<f32[64, 64]>) : i64 {
        %0 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %0 low=0 high=256 divisor=1 : i64
        %k_stop = tile.map add(%k_start, %c64) : i64
        %1 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %1 low=1 high=64 divisor=1 : i64
        %a_tile = tile.load %a, %zero_bf16 starts(%r, %c0, %k_start) steps(%c1, %c1, %c1) lengths(%c64, %k_length) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
        %b_tile = tile.load %b, %zero_bf16 starts(%r, %k_start, %c0) steps(%c1, %c1, %c1) lengths(%k_length, %c64) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
        %acc_5 = tile.dot %a_tile, %b_tile addend(%acc_4) unit="wgmma" : !tile.tile<f32[64, 64]>
        scf.yield %acc_5 : !tile.tile<f32[64, 64]>
      }
      scf.yield %acc_3 : !tile.tile<f32[64, 64]>
    }
    tile.store %c, %acc_1 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}

// -----

// The inner loop's length depends on the outer one, so both stay.
// CHECK-LABEL: func.func @triangle(
// CHECK:       scf.for {{.*}} iter_args
// CHECK:       scf.for {{.*}} iter_args
// CHECK:       tile.dot
func.func @triangle(%a: !tile.tensor<bf16[3, 64, "K"] unit 2 align 16 mappable>, %b: !tile.tensor<bf16[3, "K", 64] unit 2 align 16 mappable>, %c: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %K: i64) attributes {names = ["a", "b", "c", "K"], target = "sm_90a"} {
  %c3 = tile.constant value="3" : i64
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %K_1 = tile.assume %K low=256 high=256 divisor=16 : i64
  tile.stage blocks(%c1) label="triangle" warps=4 resident=1 {
    %acc = tile.constant value="0.0" : !tile.tile<f32[64, 64]>
    %acc_1 = scf.for %r = %c0 to %c3 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[64, 64]>) : i64 {
      %0 = tile.map mul(%c64, %r) : i64
      %1 = tile.map cdiv(%0, %c64) : i64
      %acc_3 = scf.for %k = %c0 to %1 step %c1 iter_args(%acc_4 = %acc_2) -> (!tile.tile<f32[64, 64]>) : i64 {
        %2 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %2 low=0 high=128 divisor=1 : i64
        %3 = tile.map add(%k_start, %c64) : i64
        %k_stop = tile.map min(%3, %0) : i64
        %4 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %4 low=1 high=64 divisor=1 : i64
        %a_tile = tile.load %a, %zero_bf16 starts(%r, %c0, %k_start) steps(%c1, %c1, %c1) lengths(%c64, %k_length) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
        %b_tile = tile.load %b, %zero_bf16 starts(%r, %k_start, %c0) steps(%c1, %c1, %c1) lengths(%k_length, %c64) axes=[-1, 0, 1] : !tile.tile<bf16[64, 64]>
        %acc_5 = tile.dot %a_tile, %b_tile addend(%acc_4) unit="wgmma" : !tile.tile<f32[64, 64]>
        scf.yield %acc_5 : !tile.tile<f32[64, 64]>
      }
      scf.yield %acc_3 : !tile.tile<f32[64, 64]>
    }
    tile.store %c, %acc_1 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}
