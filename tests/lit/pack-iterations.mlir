// RUN: tilec opt %s -p pack-iterations | filecheck %s

// The short rows go together, 16 elements at a time. Then each long one runs as it was written.
// CHECK-LABEL: func.func @row_sums(
// CHECK:       tile.range {{.*}} axis=#tile.axis<@r:64>
// CHECK:       scf.for
// CHECK:       tile.load %values, {{.*}} mask({{.*}} {ragged} : !tile.tile<f32[@r:64, 16]>
// CHECK:       tile.store %y, {{.*}} mask(
// CHECK:       scf.for
// CHECK:       scf.if
// CHECK:       tile.load %values, {{.*}} : !tile.tile<f32[@j_2:2048]>
// CHECK:       } else {
// CHECK:       tile.load %values, {{.*}} : !tile.tile<f32[@j:256]>
func.func @row_sums(%starts: !tile.tensor<i32["R + 1"] unit 0 align 16 mappable>, %values: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["R"] unit 0 align 16 mappable>, %R: i64, %N: i64) attributes {names = ["starts", "values", "y", "R", "N"], target = "sm_90a"} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="0" : i32
  %2 = tile.constant value="0" : i64
  %3 = tile.constant value="0.0" : f32
  %R_1 = tile.assume %R low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  tile.stage label="row_sums" {
    tile.grid %R_1 {
    ^bb0(%r: i64):
      %4 = tile.load %starts, %1 starts(%r) steps(%0) axes=[-1] : i32
      %5 = tile.map add(%r, %0) : i64
      %6 = tile.load %starts, %1 starts(%5) steps(%0) axes=[-1] : i32
      %7 = tile.map cast(%4) : i64
      %8 = tile.map cast(%6) : i64
      %9 = tile.count %7, %8 axis=#tile.axis<@j> : i64
      %total = scf.for %j = %2 to %9 step %0 iter_args(%total_1 = %3) -> (f32) : i64 {
        %j_start, %j_stop = tile.range %7, %8, %j axis=#tile.axis<@j> : i64, i64
        %10 = tile.load %values, %3 starts(%j_start) steps(%0) axes=[0] : !tile.tile<f32[@j]>
        %11 = tile.reduce %10 kind="add" axis=0 : !tile.tile<f32[1]>
        %12 = tile.view %11 axes=[] : f32
        %total_2 = tile.map add(%total_1, %12) : f32
        scf.yield %total_2 : f32
      }
      tile.store %y, %total starts(%r) steps(%0) axes=[-1]
    }
  }
  func.return
}
