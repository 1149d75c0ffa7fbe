// RUN: tilec opt %s --locations | tilec opt - --locations | filecheck %s

// Both dialects print, parse back, verify, and keep their locations.
func.func @both(%x: !tile.tensor<bf16["M", "2 * N + 1"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "M", "N"]} {
  %zero = tile.constant value="0" : i64
  %fill = tile.constant value="-inf" : bf16
  tile.stage label="first" {
    %count = tile.count %zero, %M axis=#tile.axis<@m:4> : i64
    tile.grid %count {
    ^bb0(%i: i64):
      %start, %stop = tile.range %zero, %M, %i axis=#tile.axis<@m:4> : i64, i64
      // CHECK: tile.load %x, %fill starts(%start, %zero) steps(%i, %i) axes=[0, 1] : !tile.tile<bf16[@m:4, "N"]> loc("k.tile":3:9)
      %t = tile.load %x, %fill starts(%start, %zero) steps(%i, %i) axes=[0, 1] : !tile.tile<bf16[@m:4, "N"]> loc("k.tile":3:9)
    }
  }
  tile.stage label="second" warps=4 {
    // CHECK: sm.channel slots=3 least=2 : !sm.channel<bf16[64, 64] swizzle 128>
    %ring = sm.channel slots=3 least=2 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    %origin = tile.constant value="0" : i32
    sm.fetch %ring, %x starts(%origin, %origin) axes=[0, 1]
    %slot = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
    // CHECK: sm.mma %slot, %slot contracted=[1, 0] : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8"> loc("k.tile":7:1)
    %p = sm.mma %slot, %slot contracted=[1, 0] : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8"> loc("k.tile":7:1)
    %c = sm.await values(%p) pending=0 : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
    sm.release %ring
  }
  func.return
}
