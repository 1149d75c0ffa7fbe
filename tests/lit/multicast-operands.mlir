// RUN: tilec opt %s -p multicast-operands | filecheck %s

// Only `b` is the same for both blocks and has two parts. A block without a tile still fetches and frees it.
// CHECK-LABEL: func.func @pair(
// CHECK:       %a = sm.channel slots=1 least=1 :
// CHECK-NEXT:  %b = sm.channel slots=1 least=1 multicast=2 :
// CHECK-NEXT:  %row = sm.channel slots=1 least=1 :
// CHECK:       } else {
// CHECK-NEXT:  scf.for
// CHECK-NEXT:  tile.map cast
// CHECK-NEXT:  sm.fetch %b,
// CHECK-NEXT:  sm.take %b
// CHECK-NEXT:  sm.release %b
// CHECK-NEXT:  }
// CHECK-NEXT:  {has_tile}
// CHECK-NEXT:  sm.drain_ring %b
// CHECK-NEXT:  }
func.func @pair(%x: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %M: i64, %K: i64) attributes {names = ["x", "M", "K"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero = tile.constant value="0" : i32
  tile.stage label="pair" warps=4 resident=1 multicast=2 {
    %a = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %b = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %row = sm.channel slots=1 least=1 : !sm.channel<bf16[1, 64]>
    sm.open_channels
    %rank = sm.query what="rank" : i64
    %m = tile.map cast(%rank) : i32
    %has_tile = tile.map lt(%rank, %M) : i1
    scf.if %has_tile {
      scf.for %k = %c0 to %K step %c1 : i64 {
        %at = tile.map cast(%k) : i32
        sm.fetch %a, %x starts(%m, %at) axes=[0, 1]
        %a_slot = sm.take %a : !sm.shared<bf16[64, 64] swizzle 128>
        sm.fetch %b, %x starts(%zero, %at) axes=[0, 1]
        %b_slot = sm.take %b : !sm.shared<bf16[64, 64] swizzle 128>
        sm.fetch %row, %x starts(%zero, %at) axes=[1]
        %row_slot = sm.take %row : !sm.shared<bf16[1, 64]>
        sm.release %row
        sm.release %b
        sm.release %a
      }
    } else {
      scf.yield
    } {has_tile}
  }
  func.return
}
