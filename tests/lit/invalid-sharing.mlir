// RUN: not tilec opt %s 2>&1 | filecheck %s

// Ping-pong over tiles, and multicast.

// CHECK: error: tile.stage: `ping_pong` gives each tile one warpgroup: warps=4
func.func @eight_warps() attributes {names = []} {
  tile.stage label="f" warps=8 ping_pong=unit {
    sm.barrier
  }
  func.return
}
// -----
// CHECK: error: tile.stage: `multicast` is 2 or 4
func.func @three_blocks() attributes {names = []} {
  tile.stage label="f" warps=4 multicast=3 {
    sm.barrier
  }
  func.return
}
// -----
// CHECK: error: tile.grid: `clustered` needs `multicast`
func.func @no_cluster(%n: i64) attributes {names = ["n"]} {
  tile.stage label="f" warps=4 {
    tile.grid %n clustered=unit {
    ^bb0(%i: i64):
    }
  }
  func.return
}
// -----
// CHECK: error: sm.channel: multicast=2, but not in its stage
func.func @other_blocks() attributes {names = []} {
  tile.stage label="f" warps=4 multicast=4 {
    %ring = sm.channel slots=1 least=1 multicast=2 : !sm.channel<bf16[64, 64] swizzle 128>
  }
  func.return
}
// -----
// CHECK: error: sm.channel: a slot has no 4 equal parts
func.func @small_slot() attributes {names = []} {
  tile.stage label="f" warps=4 multicast=4 {
    %ring = sm.channel slots=1 least=1 multicast=4 : !sm.channel<bf16[8, 16] swizzle 32>
  }
  func.return
}
// -----
// CHECK: error: sm.channel: its filler must end with sm.drain_ring
func.func @early_exit(%x: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %at: i32) attributes {names = ["x", "at"]} {
  tile.stage label="f" warps=4 multicast=2 {
    %ring = sm.channel slots=1 least=1 multicast=2 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%at, %at) axes=[0, 1]
  }
  func.return
}
// -----
// CHECK: error: sm.owns_tile: it needs two warpgroups on alternate tiles
func.func @one_warpgroup() attributes {names = []} {
  tile.stage label="f" warps=4 ping_pong=unit {
    %own = sm.owns_tile : i1
  }
  func.return
}
// -----
// CHECK: error: sm.take: out of turn
func.func @out_of_turn(%x: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %at: i32) attributes {names = ["x", "at"]} {
  tile.stage label="f" warps=4 ping_pong=unit {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.role kind="producer" threads=128 {
      sm.fetch %ring, %x starts(%at, %at) axes=[0, 1]
    }
    sm.role kind="consumer" threads=256 {
      %slot = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
      sm.release %ring
    }
  }
  func.return
}
