// RUN: not tilec opt %s 2>&1 | filecheck %s

// Rings, and the protocol of their slots.

// CHECK: error: sm.channel: slots=0, but a ring needs at least 1
func.func @no_slots() attributes {names = []} {
  tile.stage label="no_slots" warps=4 {
    %ring = sm.channel slots=0 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
  }
  func.return
}
// -----
// CHECK: error: sm.channel: least=2 must be from 1 to slots=1
func.func @too_few_slots() attributes {names = []} {
  tile.stage label="too_few_slots" warps=4 {
    %ring = sm.channel slots=1 least=2 : !sm.channel<bf16[64, 64] swizzle 128>
  }
  func.return
}
// -----
// CHECK: error: sm.take: its result is not the channel's slot
func.func @another_type() attributes {names = []} {
  tile.stage label="another_type" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %a = sm.take %ring : !sm.shared<f16[64, 64] swizzle 128>
  }
  func.return
}
// -----
// CHECK: error: sm.channel: nothing fills it
func.func @never_filled() attributes {names = []} {
  tile.stage label="never_filled" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    sm.release %ring
  }
  func.return
}
// -----
// CHECK: error: sm.take: it would wait for ever: its own threads fill the ring only later
func.func @filled_too_late(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="filled_too_late" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    sm.release %ring
  }
  func.return
}
// -----
// CHECK: error: sm.fetch: `warp` must be one of a warpgroup's four
func.func @fifth_warp(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="fifth_warp" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1] warp=4
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    sm.release %ring
  }
  func.return
}
// -----
// CHECK: error: sm.channel: more than one role fills it
func.func @two_fillers(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="two_fillers" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.role kind="producer" threads=32 {
      sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    }
    sm.role kind="consumer" threads=128 {
      sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    }
  }
  func.return
}
// -----
// CHECK: error: sm.take: its slot is not released on every trip of its loop
func.func @releases_deleted(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="releases_deleted" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.role kind="producer" threads=32 {
      scf.for %i = %n to %n step %n : i64 {
        sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
      }
    }
    sm.role kind="consumer" threads=128 {
      scf.for %i = %n to %n step %n : i64 {
        %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
      }
    }
  }
  func.return
}
// -----
// CHECK: error: sm.take: its slot is not released on every path through an scf.if
func.func @one_arm(%x: !tile.tensor<bf16[64, 64]>, %n: i64, %c: i1) attributes {names = ["x", "n", "c"]} {
  tile.stage label="one_arm" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    scf.if %c {
      sm.release %ring
    }
  }
  func.return
}
// -----
// CHECK: error: sm.take: its slot is not released by the end of its role or stage
func.func @last_release_deleted(%x: !tile.tensor<bf16[64, 64]>, %n: i64, %c: i1) attributes {names = ["x", "n", "c"]} {
  tile.stage label="last_release_deleted" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    scf.for %i = %n to %n step %n : i64 {
      sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
      %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
      %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
      sm.await pending=1
      sm.release %ring when(%c)
    }
    sm.await pending=0
  }
  func.return
}
// -----
// CHECK: error: sm.release: no slot has been taken
func.func @released_twice(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="released_twice" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    sm.release %ring
    sm.release %ring
  }
  func.return
}
// -----
// CHECK: error: scf.for: each trip releases more slots than it takes
func.func @released_in_a_loop(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="released_in_a_loop" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %b = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    scf.for %i = %n to %n step %n : i64 {
      sm.release %ring
    }
  }
  func.return
}
// -----
// CHECK: error: sm.take: it would wait for ever: none of the ring's 1 slots is released
func.func @ring_too_short(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="ring_too_short" warps=4 {
    %ring = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %b = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    sm.release %ring
    sm.release %ring
  }
  func.return
}
// -----
// CHECK: error: sm.from_shared: it uses a slot that has been released
func.func @used_after_release(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="used_after_release" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    sm.release %ring
    %t = sm.from_shared %a : !tile.tile<bf16[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.put: no slot has been acquired for it
func.func @not_acquired() attributes {names = []} {
  tile.stage label="not_acquired" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %z = tile.constant value="0.0" : !tile.tile<bf16[64, 64]>
    sm.put %ring, %z
  }
  func.return
}
// -----
// CHECK: error: sm.acquire: its slot is not filled on every trip of its loop
func.func @not_filled(%n: i64) attributes {names = ["n"]} {
  tile.stage label="not_filled" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    scf.for %i = %n to %n step %n : i64 {
      sm.acquire %ring
    }
  }
  func.return
}
// -----
// CHECK: error: sm.acquire: the slot acquired before is not filled
func.func @acquired_twice() attributes {names = []} {
  tile.stage label="acquired_twice" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %z = tile.constant value="0.0" : !tile.tile<bf16[64, 64]>
    sm.acquire %ring
    sm.acquire %ring
    sm.put %ring, %z
  }
  func.return
}
// -----
// CHECK: error: sm.to_shared: it uses a slot that has been released
func.func @read_too_late(%x: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>) attributes {names = ["x"]} {
  %c0 = tile.constant value="0" : i32
  tile.stage label="read_too_late" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%c0, %c0) axes=[0, 1]
    %slot = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %a = sm.from_shared %slot ahead=2 : !tile.tile<bf16[64, 64]>
    sm.release %ring
    %b = sm.to_shared %a : !sm.shared<bf16[64, 64] swizzle 128>
  }
  func.return
}
