// RUN: tilec opt %s -p share-barriers | filecheck %s

// The longer ring gives up a slot. One of only two slots keeps its own barriers.
// CHECK-LABEL: func.func @rings(
// CHECK:       %x_ring = sm.channel slots=4 least=1 barriers=[[SHARED:[0-9]+]] offset=0
// CHECK-NEXT:  %w_ring = sm.channel slots=4 least=1 barriers=[[SHARED]] offset=40960
// CHECK-NEXT:  %short = sm.channel slots=2 least=1 barriers=65680
!sums = !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
!codes = !tile.tile<i8[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
!weights = !tile.tile<bf16[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
func.func @rings(%x: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %w: !tile.tensor<i8[64, 64] unit 1 align 16 mappable>, %trips: i64) attributes {names = ["x", "w", "trips"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  tile.stage blocks(%c1) label="rings" warps=4 resident=1 shared_bytes=65712 {
    %x_ring = sm.channel slots=5 least=1 barriers=65536 offset=0 : !sm.channel<bf16[64, 64] swizzle 128>
    %w_ring = sm.channel slots=4 least=1 barriers=65616 offset=40960 : !sm.channel<i8[64, 64] swizzle 64>
    %short = sm.channel slots=2 least=1 barriers=65680 offset=57344 : !sm.channel<i8[64, 64] swizzle 64>
    sm.open_channels
    sm.role kind="producer" threads=32 {
      scf.for %i = %c0 to %trips step %c1 : i64 {
        sm.fetch %x_ring, %x starts(%c0, %c0) axes=[0, 1]
        sm.fetch %w_ring, %w starts(%c0, %c0) axes=[0, 1]
        sm.fetch %short, %w starts(%c0, %c0) axes=[0, 1]
      }
    }
    sm.role kind="consumer" threads=128 {
      scf.for %k = %c0 to %trips step %c1 : i64 {
        %right = sm.take %x_ring : !sm.shared<bf16[64, 64] swizzle 128>
        %slot = sm.take %w_ring : !sm.shared<i8[64, 64] swizzle 64>
        %other = sm.take %short : !sm.shared<i8[64, 64] swizzle 64>
        %codes = sm.from_shared %slot : !codes
        %left = tile.map cast(%codes) : !weights
        %pending = sm.mma %left, %right contracted=[1, 1] : !sums
        sm.release %w_ring
        sm.release %short
        %product = sm.await values(%pending) pending=0 : !sums
        sm.release %x_ring
      } {schedule = #tile.schedule<overlap = "decoding">}
    }
  }
  func.return
}
