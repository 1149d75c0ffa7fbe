// RUN: tilec opt %s -p pad-tiles | filecheck %s

// A load pads with zeros, which a sum ignores and a maximum does not.
// CHECK-LABEL: func.func @statistics(
// CHECK-NOT:   tile.range
// CHECK:       %[[ROW:.*]] = tile.load %x, {{.*}} lengths(%{{.*}}) axes=[-1, 0] inside=[0] : !tile.tile<f32[1024]>
// CHECK-DAG:   %[[MASKED:.*]] = tile.map select
// CHECK:       tile.reduce %[[ROW]] kind="add"
// CHECK:       tile.reduce %[[MASKED]] kind="max"
func.func @statistics(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M"] unit 0 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=513 high=1024 divisor=8 : i64
  tile.stage label="statistics" warps=4 sizes=#tile.extents<> padded=#tile.extents<"N" = 1024> {
    tile.grid %M_1 {
    ^bb0(%m: i64):
      %row = tile.load %x, %zero_f32 starts(%m, %c0) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f32["N"]>
      %0 = tile.reduce %row kind="add" axis=0 : !tile.tile<f32[1]>
      %1 = tile.view %0 axes=[] : f32
      %2 = tile.reduce %row kind="max" axis=0 : !tile.tile<f32[1]>
      %3 = tile.view %2 axes=[] : f32
      %4 = tile.map div(%1, %3) : f32
      tile.store %y, %4 starts(%m) steps(%c1) axes=[-1]
    }
  }
  func.return
}
