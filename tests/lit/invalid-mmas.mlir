// RUN: not tilec opt %s 2>&1 | filecheck %s

// MMAs: their operands, and the waits for the asynchronous ones.

// CHECK: error: sm.mma: contracted=[7, 7] must be a 0 or a 1 for each operand
func.func @no_such_axes(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="no_such_axes" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %a, %a contracted=[7, 7] : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.warp_mma: contracted=[1, 0] sums 128 elements against 64
func.func @wrong_axis() attributes {names = []} {
  tile.stage label="wrong_axis" warps=4 {
    %a = sm.staging : !sm.shared<bf16[64, 128] swizzle 128>
    %p = sm.warp_mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.warp_mma: contracted=[0, 0] gives [128, 128], which the result is not
func.func @wrong_result() attributes {names = []} {
  tile.stage label="wrong_result" warps=4 {
    %a = sm.staging : !sm.shared<bf16[64, 128] swizzle 128>
    %p = sm.warp_mma %a, %a contracted=[0, 0] : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.mma: contracted=[1, 0], but only 16-bit types and f64 can be transposed
func.func @transposed_fp8() attributes {names = []} {
  tile.stage label="transposed_fp8" warps=4 {
    %a = sm.staging : !sm.shared<f8e4m3[64, 64] swizzle 64>
    %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.mma: contracted=[0, 0], but an operand in registers is summed along its last axis
func.func @transposed_registers(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="transposed_registers" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %z = tile.constant value="0.0" : !tile.tile<bf16[64, 64]>
    %p = sm.mma %z, %a contracted=[0, 0] : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.mma: wgmma needs whole warpgroups, but warps=2
func.func @half_a_warpgroup(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="half_a_warpgroup" warps=2 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.await: pending=5, but the number of MMAs that are running is 1
func.func @more_than_run(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="more_than_run" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
    %q = sm.await values(%p) pending=5 : !tile.tile<f32[64, 64]>
    sm.release %ring
  }
  func.return
}
// -----
// CHECK: error: sm.await: pending=1 does not wait for the MMA whose result it gives
func.func @waits_for_another(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="waits_for_another" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
    %r = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
    %q = sm.await values(%r) pending=1 : !tile.tile<f32[64, 64]>
    sm.release %ring
  }
  func.return
}
// -----
// CHECK: error: sm.mma: it is never awaited
func.func @never_awaited() attributes {names = []} {
  tile.stage label="never_awaited" warps=4 {
    %a = sm.staging : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.release: a pending MMA still reads the slot
func.func @released_too_early(%x: !tile.tensor<bf16[64, 64]>, %n: i64) attributes {names = ["x", "n"]} {
  tile.stage label="released_too_early" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
    %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
    sm.release %ring
    %q = sm.await values(%p) pending=0 : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.take: its slot is not released on every trip of its loop, once the MMAs that read it are awaited
func.func @wait_deleted(%x: !tile.tensor<bf16[64, 64]>, %n: i64, %c: i1) attributes {names = ["x", "n", "c"]} {
  tile.stage label="wait_deleted" warps=4 {
    %ring = sm.channel slots=2 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    scf.for %i = %n to %n step %n : i64 {
      sm.fetch %ring, %x starts(%n, %n) axes=[0, 1]
      %a = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
      %p = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
      sm.release %ring when(%c)
    }
    sm.await pending=0
    sm.release %ring when(%c)
  }
  func.return
}
// -----
// CHECK: error: sm.mma: tile.map uses a pending accumulator
func.func @read_in_the_next_trip(%n: i64) attributes {names = ["n"]} {
  tile.stage label="read_in_the_next_trip" warps=4 {
    %a = sm.staging : !sm.shared<bf16[64, 64] swizzle 128>
    %z = tile.constant value="0.0" : !tile.tile<f32[64, 64]>
    %sum = scf.for %i = %n to %n step %n iter_args(%p = %z) -> (!tile.tile<f32[64, 64]>) : i64 {
      %r = tile.map neg(%p) : !tile.tile<f32[64, 64]>
      %s = sm.mma %a, %a contracted=[1, 0] : !tile.tile<f32[64, 64]>
      scf.yield %s : !tile.tile<f32[64, 64]>
    }
    %q = sm.await values(%sum) pending=0 : !tile.tile<f32[64, 64]>
  }
  func.return
}
// -----
// CHECK: error: sm.mma: tile.reduce uses a pending accumulator
func.func @band_is_reduced() attributes {names = []} {
  tile.stage label="band_is_reduced" warps=4 {
    %a = sm.staging : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %a, %a banded=unit contracted=[1, 0] : !tile.tile<f32[64, 64]>
    %r = tile.map neg(%p) : !tile.tile<f32[64, 64]>
    %s = tile.reduce %r kind="add" axis=1 : !tile.tile<f32[64, 1]>
  }
  func.return
}
