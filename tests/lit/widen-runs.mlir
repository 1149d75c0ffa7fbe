// RUN: tilec opt %s -p widen-runs | filecheck %s

// Sixteen runs of ten make one tile. Its columns are summed first, and only their totals are joined by runs.
// CHECK-LABEL: func.func @group_sums(
// CHECK:       %[[TWO:.*]] = tile.constant value="2" : i64
// CHECK:       tile.grid %[[TWO]]
// CHECK:       %[[V:.*]] = tile.load %x{{.*}} axes=[0, 2] : !tile.tile<f16[4096, 1, 160]>
// CHECK:       %[[COLUMNS:.*]] = tile.reduce {{.*}} axis=0 : !tile.tile<f32[1, 1, 160]>
// CHECK:       %[[RUNS:.*]] = tile.load %[[COLUMNS]]{{.*}} : !tile.tile<f32[1, 10, 16]>
// CHECK:       tile.reduce %[[RUNS]] kind="add" axis=1
// CHECK:       tile.store %y{{.*}} mask(
func.func @group_sums(%x: !tile.tensor<f16[4096, 320] unit 1 align 16>, %y: !tile.tensor<f32[32] unit 0 align 16>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c10 = tile.constant value="10" : i64
  %c32 = tile.constant value="32" : i64
  %zero = tile.constant value="0.0" : f16
  tile.stage label="group_sums" {
    tile.grid %c32 {
    ^bb0(%g: i64):
      %lo = tile.map mul(%g, %c10) : i64
      %v = tile.load %x, %zero starts(%c0, %lo) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f16[4096, 10]>
      %wide = tile.map cast(%v) : !tile.tile<f32[4096, 10]>
      %rows = tile.reduce %wide kind="add" axis=1 : !tile.tile<f32[4096, 1]>
      %all = tile.reduce %rows kind="add" axis=0 : !tile.tile<f32[1, 1]>
      %total = tile.view %all axes=[] : f32
      tile.store %y, %total starts(%g) steps(%c1) axes=[-1]
    }
  }
  func.return
}
