// RUN: tilec opt %s -p unroll-taps | filecheck %s

// A short loop goes, and its sum is still known to be one.
// CHECK-LABEL: func.func @whole(
// CHECK-NOT:   scf.for
// CHECK:       tile.load %x
// CHECK:       tile.map add({{.*}}) {running}
// CHECK:       tile.load %x
// CHECK-NOT:   tile.load
// CHECK:       tile.store
func.func @whole(%x: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %w: !tile.tensor<f32["K"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64, %K: i64) attributes {names = ["x", "w", "y", "N", "K"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="2" : i64
  %2 = tile.constant value="1" : i64
  %3 = tile.constant value="0.0" : f32
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  tile.stage label="whole" {
    %4 = tile.count %0, %N_1 axis=#tile.axis<@n> : i64
    tile.grid %4 {
    ^bb0(%n: i64):
      %n_start, %n_stop = tile.range %0, %N_1, %n axis=#tile.axis<@n> : i64, i64
      %total = tile.constant value="0.0" : !tile.tile<f32[@n]>
      %total_1 = scf.for %k = %0 to %1 step %2 iter_args(%total_2 = %total) -> (!tile.tile<f32[@n]>) : i64 {
        %5 = tile.map add(%n_start, %k) : i64
        %6 = tile.load %x, %3 starts(%5) steps(%2) axes=[0] : !tile.tile<f32[@n]>
        %total_3 = tile.map add(%total_2, %6) : !tile.tile<f32[@n]>
        scf.yield %total_3 : !tile.tile<f32[@n]>
      }
      tile.store %y, %total_1 starts(%n_start) steps(%2) axes=[0]
    }
  }
  func.return
}

// One of unknown length takes eight trips at a time, and those past its end change nothing.
// CHECK-LABEL: func.func @partly(
// CHECK:       %[[STEP:.*]] = tile.constant value="8"
// CHECK:       scf.for {{.*}} to %[[K:.*]] step %[[STEP]]
// CHECK:       %[[COUNTS:.*]] = tile.map lt(%{{.*}}, %[[K]])
// CHECK:       tile.map select(%[[COUNTS]],
func.func @partly(%x: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %w: !tile.tensor<f32["K"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64, %K: i64) attributes {names = ["x", "w", "y", "N", "K"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0.0" : f32
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  tile.stage label="partly" {
    %3 = tile.count %0, %N_1 axis=#tile.axis<@n> : i64
    tile.grid %3 {
    ^bb0(%n: i64):
      %n_start, %n_stop = tile.range %0, %N_1, %n axis=#tile.axis<@n> : i64, i64
      %total = tile.constant value="0.0" : !tile.tile<f32[@n]>
      %total_1 = scf.for %k = %0 to %K_1 step %1 iter_args(%total_2 = %total) -> (!tile.tile<f32[@n]>) : i64 {
        %4 = tile.map add(%n_start, %k) : i64
        %5 = tile.load %x, %2 starts(%4) steps(%1) axes=[0] : !tile.tile<f32[@n]>
        %total_3 = tile.map add(%total_2, %5) : !tile.tile<f32[@n]>
        scf.yield %total_3 : !tile.tile<f32[@n]>
      }
      tile.store %y, %total_1 starts(%n_start) steps(%1) axes=[0]
    }
  }
  func.return
}
