// RUN: tilec opt %s -p rotate-loads | filecheck %s

// Neither load runs for a trip that the loop does not have.
// CHECK-LABEL: func.func @scaled(
// CHECK:       %[[RUNS:.*]] = tile.map lt(%c0, %trips)
// CHECK:       %[[FIRST:.*]] = tile.load %scales, %zero starts(%c0, %c0) {{.*}} mask(%[[RUNS]])
// CHECK:       scf.for %k = {{.*}}, %[[NOW:.*]] = %[[FIRST]])
// CHECK:       %[[AHEAD:.*]] = tile.map add(%k,
// CHECK:       %[[GOES_ON:.*]] = tile.map lt(%[[AHEAD]], %trips)
// CHECK:       %[[NEXT:.*]] = tile.load %scales, %zero starts(%c0, %[[AHEAD]]) {{.*}} mask(%[[GOES_ON]])
// CHECK:       tile.map mul(%product, %[[NOW]])
// CHECK:       scf.yield %total, %[[NEXT]]
!sums = !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
func.func @scaled(%scales: !tile.tensor<f32[64, "trips"] unit 1 align 16 mappable>, %x: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %trips: i64) attributes {names = ["scales", "x", "y", "trips"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  %zero = tile.constant value="0.0" : f32
  tile.stage blocks(%c1) label="scaled" warps=4 resident=1 {
    %ring = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    %zeros = tile.constant value="0.0" : !sums
    %sum = scf.for %k = %c0 to %trips step %c1 iter_args(%acc = %zeros) -> (!sums) : i64 {
      sm.fetch %ring, %x starts(%c0, %c0) axes=[0, 1]
      %slot = sm.take %ring : !sm.shared<bf16[64, 64] swizzle 128>
      %pending = sm.mma %slot, %slot contracted=[1, 1] : !sums
      %product = sm.await values(%pending) pending=0 : !sums
      sm.release %ring
      %scale = tile.load %scales, %zero starts(%c0, %k) steps(%c1, %c1) lengths(%c64, %c1) axes=[0, -1] vector=1 : !tile.tile<f32[64, 1], "t8:4 r2 t4:32, -">
      %scaled = tile.map mul(%product, %scale) : !sums
      %total = tile.map add(%acc, %scaled) : !sums
      scf.yield %total : !sums
    }
    tile.store %y, %sum starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] vector=2
  }
  func.return
}
