// RUN: tilec opt %s -p unroll-channels | filecheck %s

// Each channel is loaded apart, and their sum is two additions.
// CHECK-LABEL:   func.func @luma(
// CHECK-COUNT-3: tile.load %x, {{.*}} axes=[0, -1] : !tile.tile<u8[@n, 1]>
// CHECK-NOT:     tile.reduce
// CHECK-COUNT-2: tile.map add({{.*}}) : !tile.tile<i32[@n, 1]>
// CHECK:         tile.store
func.func @luma(%x: !tile.tensor<u8["N", 3] unit 1>, %y: !tile.tensor<i32["N"] unit 0 align 16>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0" : ui8
  tile.stage label="luma" {
    %3 = tile.count %0, %N axis=#tile.axis<@n> : i64
    tile.grid %3 {
    ^bb0(%n: i64):
      %n_start, %n_stop = tile.range %0, %N, %n axis=#tile.axis<@n> : i64, i64
      %4 = tile.load %x, %2 starts(%n_start, %0) steps(%1, %1) axes=[0, 1] : !tile.tile<u8[@n, 3]>
      %5 = tile.map cast(%4) : !tile.tile<i32[@n, 3]>
      %6 = tile.reduce %5 kind="add" axis=1 : !tile.tile<i32[@n, 1]>
      %7 = tile.view %6 axes=[0] : !tile.tile<i32[@n]>
      tile.store %y, %7 starts(%n_start) steps(%1) axes=[0]
    }
  }
  func.return
}

// Aligned pixels stay as they are.
// CHECK-LABEL: func.func @aligned(
// CHECK:       tile.reduce
func.func @aligned(%x: !tile.tensor<u8["N", 3] unit 1 align 16>, %y: !tile.tensor<i32["N"] unit 0 align 16>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0" : ui8
  tile.stage label="aligned" {
    %3 = tile.count %0, %N axis=#tile.axis<@n> : i64
    tile.grid %3 {
    ^bb0(%n: i64):
      %n_start, %n_stop = tile.range %0, %N, %n axis=#tile.axis<@n> : i64, i64
      %4 = tile.load %x, %2 starts(%n_start, %0) steps(%1, %1) axes=[0, 1] : !tile.tile<u8[@n, 3]>
      %5 = tile.map cast(%4) : !tile.tile<i32[@n, 3]>
      %6 = tile.reduce %5 kind="add" axis=1 : !tile.tile<i32[@n, 1]>
      %7 = tile.view %6 axes=[0] : !tile.tile<i32[@n]>
      tile.store %y, %7 starts(%n_start) steps(%1) axes=[0]
    }
  }
  func.return
}
