// RUN: tilec opt %s -p alternate-tiles | filecheck %s

// The turn covers the takes and not the epilogue. The other warpgroup passes over the loop's slots at once.
// CHECK-LABEL: func.func @two(
// CHECK:       sm.role kind="producer" threads=128 registers=24
// CHECK:       sm.role kind="consumer" threads=256 registers=240
// CHECK-NEXT:  sm.turn action="start"
// CHECK:       %[[OWN:.*]] = sm.owns_tile
// CHECK-NEXT:  scf.if %[[OWN]]
// CHECK-NEXT:  sm.turn action="take"
// CHECK-NEXT:  scf.for
// CHECK:       sm.turn action="pass"
// CHECK-NEXT:  tile.store
// CHECK-NEXT:  } else {
// CHECK-NOT:   scf.for
// CHECK:       %[[TRIPS:.*]] = tile.map max
// CHECK-NEXT:  sm.skip %ring, %[[TRIPS]]
func.func @two(%x: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %y: !tile.tensor<i64["M"] unit 0 align 16 mappable>, %M: i64, %K: i64) attributes {names = ["x", "y", "M", "K"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0" : i32
  %steps = tile.assume %K low=1 high=4096 divisor=1 : i64
  tile.stage label="two" warps=4 resident=1 ping_pong=unit {
    %ring = sm.channel slots=4 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.role kind="producer" threads=32 {
      scf.for %t = %c0 to %M step %c1 : i64 {
        scf.for %k = %c0 to %steps step %c1 : i64 {
          sm.fetch %ring, %x starts(%zero, %zero) axes=[0, 1]
        }
      } {grid}
    }
    sm.role kind="consumer" threads=128 {
      scf.for %t = %c0 to %M step %c1 : i64 {
        scf.for %k = %c0 to %steps step %c1 : i64 {
          %slot = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
          sm.release %ring
        }
        tile.store %y, %t starts(%t) steps(%c1) axes=[-1]
      } {grid}
    }
  }
  func.return
}

// -----

// Without a producer, one warpgroup takes every tile.
// CHECK-LABEL: func.func @alone(
// CHECK:       tile.stage label="alone" warps=4 resident=1 {
func.func @alone() attributes {names = [], target = "sm_90a"} {
  tile.stage label="alone" warps=4 resident=1 ping_pong=unit {
    sm.barrier
  }
  func.return
}
