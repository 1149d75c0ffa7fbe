// RUN: tilec opt %s -p privatize-atomics | filecheck %s

// The copies have the longest length of the class, and only the atomic with `copies` goes there.
// CHECK-LABEL: func.func @histogram(
// CHECK:       %[[OWN:.*]] = sm.private_copies kind="add" : !sm.shared<i32[64, 32]>
// CHECK:       sm.private_atomic %[[OWN]], %counts, %ones starts(%keys)
// CHECK-NEXT:  tile.atomic %others
// CHECK:       scf.for
// CHECK:       %[[TOTAL:.*]] = sm.join_copies %[[OWN]]
// CHECK:       tile.map ne(%[[TOTAL]],
// CHECK:       tile.atomic %counts, %[[TOTAL]]
!keys = !tile.tile<i64[128], "t128:1">
!ones = !tile.tile<i32[128], "t128:1">
func.func @histogram(%x: !tile.tensor<i64[128] unit 0>, %counts: !tile.tensor<i32["B"] unit 0>, %others: !tile.tensor<i32["B"] unit 0>, %B: i64) attributes {names = ["x", "counts", "others", "B"], target = "sm_90a"} {
  %B_1 = tile.assume %B low=17 high=64 divisor=1 : i64
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  tile.stage blocks(%c1) label="histogram" warps=4 {
    %keys = tile.load %x, %c0 starts(%c0) steps(%c1) axes=[0] : !keys
    %ones = tile.constant value="1" : !ones
    %0 = tile.atomic %counts, %ones starts(%keys) steps(%c1) kind="add" copies=32 axes=[-1] : !ones
    %1 = tile.atomic %others, %ones starts(%keys) steps(%c1) kind="add" axes=[-1] : !ones
  }
  func.return
}
