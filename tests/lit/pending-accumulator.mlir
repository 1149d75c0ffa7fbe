// RUN: not tilec opt %s 2>&1 | filecheck %s

// CHECK: tile.map uses a pending accumulator
func.func @too_early() attributes {names = []} {
  tile.stage label="too_early" warps=4 {
    %ring = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %slot = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    %p = sm.mma %slot, %slot contracted=[1, 0] : !tile.tile<f32[64, 64]>
    %q = tile.map neg(%p) : !tile.tile<f32[64, 64]>
  }
  func.return
}
