// RUN: tilec opt %s -p share-loads | filecheck %s

// CHECK-LABEL: func.func @differences(
// CHECK:       tile.window %x, {{.*}} axes=[0, 1] steps=[1, 1] offsets=[-1, 0, 0, 0, 0, 1] vector=4
// CHECK-NOT:   tile.load
// CHECK:       tile.store %y, {{.*}} patch=[{{[0-9]+}}, 4]
func.func @differences(%x: !tile.tensor<f32["H", "W"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["H", "W"] unit 1 align 16 mappable>, %H: i64, %W: i64) attributes {names = ["x", "y", "H", "W"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0.0" : f32
  %H_1 = tile.assume %H low=1 high=268435456 divisor=1 : i64
  %W_1 = tile.assume %W low=1 high=268435456 divisor=16 : i64
  tile.stage label="differences" warps=4 sizes=#tile.extents<@i = 64, @j = 128> padded=#tile.extents<@i = 64, @j = 128> {
    %3 = tile.count %0, %H_1 axis=#tile.axis<@i> : i64
    %4 = tile.count %0, %W_1 axis=#tile.axis<@j> : i64
    tile.grid %3 {
    ^bb0(%i: i64):
      %i_start, %i_stop = tile.range %0, %H_1, %i axis=#tile.axis<@i> : i64, i64
      %5 = tile.map sub(%i_start, %1) : i64
      tile.grid %4 {
      ^bb0(%j: i64):
        %j_start, %j_stop = tile.range %0, %W_1, %j axis=#tile.axis<@j> : i64, i64
        %6 = tile.load %x, %2 starts(%5, %j_start) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@i, @j]>
        %7 = tile.load %x, %2 starts(%i_start, %j_start) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@i, @j]>
        %8 = tile.map sub(%6, %7) : !tile.tile<f32[@i, @j]>
        %9 = tile.map add(%j_start, %1) : i64
        %10 = tile.load %x, %2 starts(%i_start, %9) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@i, @j]>
        %11 = tile.map add(%8, %10) : !tile.tile<f32[@i, @j]>
        tile.store %y, %11 starts(%i_start, %j_start) steps(%1, %1) axes=[0, 1]
      }
    }
  }
  func.return
}

// Whether pixels lie side by side is tested as the kernel runs.
// CHECK-LABEL: func.func @channels(
// CHECK:       sm.stride %x axis=1
// CHECK:       tile.window %x, {{.*}} wide({{.*}} pitch=3 vector=4
func.func @channels(%x: !tile.tensor<f32["H", "W", 3] unit 2 align 4>, %y: !tile.tensor<f32["H", "W"] unit 1 align 16 mappable>, %H: i64, %W: i64) attributes {names = ["x", "y", "H", "W"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0.0" : f32
  %3 = tile.constant value="2" : i64
  %H_1 = tile.assume %H low=1 high=268435456 divisor=1 : i64
  %W_1 = tile.assume %W low=1 high=268435456 divisor=16 : i64
  tile.stage label="channels" warps=4 sizes=#tile.extents<@i = 32, @j = 128> padded=#tile.extents<@i = 32, @j = 128> {
    %4 = tile.count %0, %H_1 axis=#tile.axis<@i> : i64
    %5 = tile.count %0, %W_1 axis=#tile.axis<@j> : i64
    tile.grid %4 {
    ^bb0(%i: i64):
      %i_start, %i_stop = tile.range %0, %H_1, %i axis=#tile.axis<@i> : i64, i64
      tile.grid %5 {
      ^bb0(%j: i64):
        %j_start, %j_stop = tile.range %0, %W_1, %j axis=#tile.axis<@j> : i64, i64
        %6 = tile.load %x, %2 starts(%i_start, %j_start, %0) steps(%1, %1, %1) axes=[0, 1, -1] : !tile.tile<f32[@i, @j]>
        %7 = tile.load %x, %2 starts(%i_start, %j_start, %3) steps(%1, %1, %1) axes=[0, 1, -1] : !tile.tile<f32[@i, @j]>
        %8 = tile.map add(%6, %7) : !tile.tile<f32[@i, @j]>
        tile.store %y, %8 starts(%i_start, %j_start) steps(%1, %1) axes=[0, 1]
      }
    }
  }
  func.return
}
