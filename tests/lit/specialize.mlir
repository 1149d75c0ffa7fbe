// RUN: tilec opt %s -p specialize | filecheck %s

// Rows of 1030 halves are aligned to 4 bytes only; a temp's rows are padded.
// CHECK-LABEL: func.func @flip(
// CHECK:       %x: !tile.tensor<f16["M", "N"] unit 1 align 4>
// CHECK:       tile.assume %M low=17 high=64 divisor=1
// CHECK:       tile.assume %N low=1025 high=2048 divisor=2
// CHECK:       tile.temp {{.*}} unit 1 align 16 mappable>
// CHECK-NOT:   tile.assert
func.func @flip(%x: !tile.tensor<f16["M", "N"]>, %y: !tile.tensor<f16["M", "N"]>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], variant = #tile.variant<target = "sm_90a", tensors = [["x", <unit_axis = 1, alignment = 4>], ["y", <unit_axis = 1, alignment = 4>]], sizes = [["M", <low = 17, high = 64>], ["N", <low = 1025, high = 2048, divisor = 2>]]>, target = "sm_90a"} {
  %t = tile.temp label="t" : !tile.tensor<f16["M", "N"]>
  tile.stage label="flip" {
    tile.grid %M {
    ^bb0(%m: i64):
      %c100 = tile.constant value="100" : i64
      %0 = tile.map lt(%m, %c100) : i1
      tile.assert %0 message="dropped, since nothing asked for checks"
      %c1 = tile.constant value="1" : i64
      %c0 = tile.constant value="0" : i64
      %zero_f16 = tile.constant value="0.0" : f16
      %x_tile = tile.load %x, %zero_f16 starts(%m, %c0) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f16["N"]>
      tile.store %t, %x_tile starts(%m, %c0) steps(%c1, %c1) axes=[-1, 0]
    }
  }
  tile.stage label="flip" attributes {unfused = "from flip: it may read another iteration's tile of `t`"} {
    tile.grid %M {
    ^bb0(%m_1: i64):
      %c1_1 = tile.constant value="1" : i64
      %1 = tile.map sub(%M, %c1_1) : i64
      %2 = tile.map sub(%1, %m_1) : i64
      %c0_1 = tile.constant value="0" : i64
      %zero_f16_1 = tile.constant value="0.0" : f16
      %t_tile = tile.load %t, %zero_f16_1 starts(%2, %c0_1) steps(%c1_1, %c1_1) axes=[-1, 0] : !tile.tile<f16["N"]>
      tile.store %y, %t_tile starts(%m_1, %c0_1) steps(%c1_1, %c1_1) axes=[-1, 0]
    }
  }
  func.return
}
