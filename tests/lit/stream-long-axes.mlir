// RUN: tilec opt %s -p stream-long-axes | filecheck %s

// Both sums share the first sweep. The second reloads the row, and stores it.
// CHECK-LABEL: func.func @standardise(
// CHECK:       scf.for {{.*}} -> (!tile.tile<f32[@m, 1]>, !tile.tile<f32[@m, 1]>)
// CHECK:       tile.load %x{{.*}} : !tile.tile<f32[@m, @chunk1]>
// CHECK-NOT:   tile.load
// CHECK:       scf.yield
// CHECK:       scf.for
// CHECK:       tile.load %x{{.*}} : !tile.tile<f32[@m, @chunk2]>
// CHECK:       tile.store %x
// CHECK-NOT:   scf.for
func.func @standardise(%x: !tile.tensor<f32["M", 2000000] unit 1 align 16 mappable>, %M: i64) attributes {names = ["x", "M"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %0 = tile.constant value="2000000.0" : f32
  %M_1 = tile.assume %M low=1025 high=268435456 divisor=16 : i64
  tile.stage label="standardise" {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      %v = tile.load %x, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[@m, 2000000]>
      %1 = tile.reduce %v kind="add" axis=1 : !tile.tile<f32[@m, 1]>
      %2 = tile.map div(%1, %0) : !tile.tile<f32[@m, 1]>
      %3 = tile.map sub(%v, %2) : !tile.tile<f32[@m, 2000000]>
      %4 = tile.map mul(%v, %v) : !tile.tile<f32[@m, 2000000]>
      %5 = tile.reduce %4 kind="add" axis=1 : !tile.tile<f32[@m, 1]>
      %6 = tile.map div(%5, %0) : !tile.tile<f32[@m, 1]>
      %7 = tile.map rsqrt(%6) : !tile.tile<f32[@m, 1]>
      %8 = tile.map mul(%3, %7) : !tile.tile<f32[@m, 2000000]>
      tile.store %x, %8 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1]
    }
  }
  func.return
}

// -----

// The depth becomes the loop that one would write by hand.
// CHECK-LABEL: func.func @deep(
// CHECK:       scf.for {{.*}} iter_args(%[[ACC:.*]] = {{.*}}) -> (!tile.tile<f32[@m, @n]>)
// CHECK:       %[[A:.*]] = tile.load %a{{.*}} : !tile.tile<bf16[@m, @chunk1]>
// CHECK:       %[[B:.*]] = tile.load %b{{.*}} : !tile.tile<bf16[@chunk1, @n]>
// CHECK:       tile.dot %[[A]], %[[B]] addend(%[[ACC]])
func.func @deep(%a: !tile.tensor<bf16["M", 4096] unit 1 align 16 mappable>, %b: !tile.tensor<bf16[4096, "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %M_1 = tile.assume %M low=1025 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1025 high=268435456 divisor=16 : i64
  tile.stage label="deep" {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    %n_tiles = tile.count %c0, %N_1 axis=#tile.axis<@n> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0, %N_1, %n axis=#tile.axis<@n> : i64, i64
        %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@m, 4096]>
        %b_tile = tile.load %b, %zero_bf16 starts(%c0, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[4096, @n]>
        %0 = tile.dot %a_tile, %b_tile : !tile.tile<f32[@m, @n]>
        %1 = tile.map cast(%0) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %1 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// A depth of 256 fits on the chip, and stays whole.
// CHECK-LABEL: func.func @shallow(
// CHECK-NOT:   scf.for
// CHECK:       tile.dot
func.func @shallow(%a: !tile.tensor<bf16["M", 256] unit 1 align 16 mappable>, %b: !tile.tensor<bf16[256, "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %M_1 = tile.assume %M low=1025 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1025 high=268435456 divisor=16 : i64
  tile.stage label="shallow" {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    %n_tiles = tile.count %c0, %N_1 axis=#tile.axis<@n> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0, %N_1, %n axis=#tile.axis<@n> : i64, i64
        %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@m, 256]>
        %b_tile = tile.load %b, %zero_bf16 starts(%c0, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[256, @n]>
        %0 = tile.dot %a_tile, %b_tile : !tile.tile<f32[@m, @n]>
        %1 = tile.map cast(%0) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %1 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// One vector is on both axes of an outer product, and only the rows need cutting.
// CHECK-LABEL: func.func @outer(
// CHECK:       tile.load %x{{.*}} : !tile.tile<f32[300]>
// CHECK:       scf.for
// CHECK:       tile.load %x{{.*}} : !tile.tile<f32[@chunk1]>
// CHECK:       tile.map mul{{.*}} : !tile.tile<f32[@chunk1, 300]>
func.func @outer(%x: !tile.tensor<f32[300] unit 0 align 16 mappable>, %y: !tile.tensor<f32[300, 300] unit 1 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %zero_f32 = tile.constant value="0.0" : f32
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  tile.stage label="outer" {
    %v = tile.load %x, %zero_f32 starts(%c0) steps(%c1) axes=[0] : !tile.tile<f32[300]>
    %0 = tile.view %v axes=[0, -1] : !tile.tile<f32[300, 1]>
    %1 = tile.view %v axes=[-1, 0] : !tile.tile<f32[1, 300]>
    %2 = tile.map mul(%0, %1) : !tile.tile<f32[300, 300]>
    tile.store %y, %2 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1]
  }
  func.return
}
