// RUN: tilec opt %s -p split-reductions | filecheck %s

// Split-K: 32 tiles would leave most of the GPU idle. The epilogue moves to a second stage, with its own axes.
// CHECK-LABEL:   func.func @few_rows(
// CHECK:         %parts = tile.temp {{.*}} : !tile.tensor<f32[4, 128, 4096] unit 2
// CHECK:         tile.stage
// CHECK:         ^bb0(%share: i64):
// CHECK:         %[[PART:.*]] = scf.for
// CHECK:         tile.dot
// CHECK-NOT:     tile.map max
// CHECK:         tile.store %parts, %[[PART]] starts(%share, %m_start, %n_start)
// CHECK:         tile.stage
// CHECK-NOT:     scf.for
// CHECK-COUNT-4: tile.load %parts{{.*}} : !tile.tile<f32[@m_2, @n_2]>
// CHECK:         tile.map max
// CHECK:         tile.store %c
func.func @few_rows(%a: !tile.tensor<bf16[128, 14336] unit 1 align 16 mappable>, %b: !tile.tensor<bf16[14336, 4096] unit 1 align 16 mappable>, %c: !tile.tensor<bf16[128, 4096] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c128 = tile.constant value="128" : i64
  %c4096 = tile.constant value="4096" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %zero_f32 = tile.constant value="0.0" : f32
  %c14336 = tile.constant value="14336" : i64
  tile.stage label="few_rows" {
    %m_tiles = tile.count %c0, %c128 axis=#tile.axis<@m> : i64
    %n_tiles = tile.count %c0, %c4096 axis=#tile.axis<@n> : i64
    %chunk1_tiles = tile.count %c0, %c14336 axis=#tile.axis<@chunk1> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %c128, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0, %c4096, %n axis=#tile.axis<@n> : i64, i64
        %0 = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %1 = scf.for %2 = %c0 to %chunk1_tiles step %c1 iter_args(%3 = %0) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %4, %5 = tile.range %c0, %c14336, %2 axis=#tile.axis<@chunk1> : i64, i64
          %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %4) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@m, @chunk1]>
          %b_tile = tile.load %b, %zero_bf16 starts(%4, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@chunk1, @n]>
          %6 = tile.dot %a_tile, %b_tile addend(%3) : !tile.tile<f32[@m, @n]>
          scf.yield %6 : !tile.tile<f32[@m, @n]>
        }
        %7 = tile.map max(%1, %zero_f32) : !tile.tile<f32[@m, @n]>
        %8 = tile.map cast(%7) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %8 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// A GEMM with enough tiles for the GPU stays whole.
// CHECK-LABEL: func.func @many_rows(
// CHECK-NOT:   tile.temp
// CHECK:       tile.stage
// CHECK-NOT:   tile.stage
func.func @many_rows(%a: !tile.tensor<bf16[1024, 14336] unit 1 align 16 mappable>, %b: !tile.tensor<bf16[14336, 4096] unit 1 align 16 mappable>, %c: !tile.tensor<bf16[1024, 4096] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1024 = tile.constant value="1024" : i64
  %c4096 = tile.constant value="4096" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c14336 = tile.constant value="14336" : i64
  tile.stage label="many_rows" {
    %m_tiles = tile.count %c0, %c1024 axis=#tile.axis<@m> : i64
    %n_tiles = tile.count %c0, %c4096 axis=#tile.axis<@n> : i64
    %chunk1_tiles = tile.count %c0, %c14336 axis=#tile.axis<@chunk1> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %c1024, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0, %c4096, %n axis=#tile.axis<@n> : i64, i64
        %0 = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %1 = scf.for %2 = %c0 to %chunk1_tiles step %c1 iter_args(%3 = %0) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %4, %5 = tile.range %c0, %c14336, %2 axis=#tile.axis<@chunk1> : i64, i64
          %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %4) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@m, @chunk1]>
          %b_tile = tile.load %b, %zero_bf16 starts(%4, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@chunk1, @n]>
          %6 = tile.dot %a_tile, %b_tile addend(%3) : !tile.tile<f32[@m, @n]>
          scf.yield %6 : !tile.tile<f32[@m, @n]>
        }
        %7 = tile.map cast(%1) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %7 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// Many parts are one tile.
// CHECK-LABEL: func.func @total(
// CHECK:       tile.grid
// CHECK:       scf.for
// CHECK:       tile.store %parts
// CHECK:       tile.stage
// CHECK-NOT:   tile.grid
// CHECK:       %[[PARTS:.*]] = tile.load %parts{{.*}} : !tile.tile<f32[528, 1]>
// CHECK:       tile.reduce %[[PARTS]] kind="add" axis=0
func.func @total(%x: !tile.tensor<f32[100000000] unit 0 align 16 mappable>, %y: !tile.tensor<f32[1] unit 0 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c100000000 = tile.constant value="100000000" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  tile.stage label="total" {
    %state = tile.constant value="0.0" : !tile.tile<f32[1]>
    %k_tiles = tile.count %c0, %c100000000 axis=#tile.axis<@k> : i64
    %state_1 = scf.for %k = %c0 to %k_tiles step %c1 iter_args(%state_2 = %state) -> (!tile.tile<f32[1]>) : i64 {
      %k_start, %k_stop = tile.range %c0, %c100000000, %k axis=#tile.axis<@k> : i64, i64
      %x_tile = tile.load %x, %zero_f32 starts(%k_start) steps(%c1) axes=[0] : !tile.tile<f32[@k]>
      %0 = tile.reduce %x_tile kind="add" axis=0 : !tile.tile<f32[1]>
      %1 = tile.view %0 axes=[] : f32
      %state_3 = tile.map add(%state_2, %1) : !tile.tile<f32[1]>
      scf.yield %state_3 : !tile.tile<f32[1]>
    }
    tile.store %y, %state_1 starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}

// -----

// Each step needs the one before it.
// CHECK-LABEL: func.func @decayed(
// CHECK-NOT:   tile.temp
// CHECK:       tile.stage
// CHECK-NOT:   tile.stage
func.func @decayed(%x: !tile.tensor<f32[100000000] unit 0 align 16 mappable>, %y: !tile.tensor<f32[1] unit 0 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c100000000 = tile.constant value="100000000" : i64
  %c1 = tile.constant value="1" : i64
  %half = tile.constant value="0.5" : f32
  %zero_f32 = tile.constant value="0.0" : f32
  tile.stage label="decayed" {
    %state = tile.constant value="0.0" : !tile.tile<f32[1]>
    %k_tiles = tile.count %c0, %c100000000 axis=#tile.axis<@k:1024> : i64
    %state_1 = scf.for %k = %c0 to %k_tiles step %c1 iter_args(%state_2 = %state) -> (!tile.tile<f32[1]>) : i64 {
      %k_start, %k_stop = tile.range %c0, %c100000000, %k axis=#tile.axis<@k:1024> : i64, i64
      %0 = tile.map mul(%half, %state_2) : !tile.tile<f32[1]>
      %x_tile = tile.load %x, %zero_f32 starts(%k_start) steps(%c1) axes=[0] : !tile.tile<f32[@k:1024]>
      %1 = tile.reduce %x_tile kind="add" axis=0 : !tile.tile<f32[1]>
      %2 = tile.view %1 axes=[] : f32
      %state_3 = tile.map add(%0, %2) : !tile.tile<f32[1]>
      scf.yield %state_3 : !tile.tile<f32[1]>
    }
    tile.store %y, %state_1 starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}
// -----

// A chain: the squares are summed in the first sum's sweep, about a pivot, and the loop that stores is dealt out.
// CHECK-LABEL:   func.func @centred(
// CHECK-COUNT-4: tile.temp
// CHECK:         tile.stage {{.*}}does = "parts"
// CHECK:         tile.load %x
// CHECK-NOT:     tile.load %x
// CHECK-COUNT-4: tile.store %parts
// CHECK:         tile.stage {{.*}}does = "spread"
// CHECK-COUNT-4: tile.load %parts
// CHECK:         scf.for
// CHECK-NOT:     scf.for
// CHECK:         tile.store %y
func.func @centred(%x: !tile.tensor<f32[1000000] unit 0 align 16 mappable>, %y: !tile.tensor<f32[1000000] unit 0 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0.0" : f32
  %3 = tile.constant value="1000000" : i64
  tile.stage label="centred" {
    %4 = tile.count %0, %3 axis=#tile.axis<@chunk1> : i64
    %5 = tile.constant value="0.0" : !tile.tile<f32[1]>
    %6 = scf.for %7 = %0 to %4 step %1 iter_args(%8 = %5) -> (!tile.tile<f32[1]>) : i64 {
      %9, %10 = tile.range %0, %3, %7 axis=#tile.axis<@chunk1> : i64, i64
      %11 = tile.load %x, %2 starts(%9) steps(%1) axes=[0] : !tile.tile<f32[@chunk1]>
      %12 = tile.reduce %11 kind="add" axis=0 : !tile.tile<f32[1]>
      %13 = tile.map add(%8, %12) : !tile.tile<f32[1]>
      scf.yield %13 : !tile.tile<f32[1]>
    }
    %14 = tile.view %6 axes=[] : f32
    %15 = tile.count %0, %3 axis=#tile.axis<@chunk2> : i64
    %16 = scf.for %17 = %0 to %15 step %1 iter_args(%18 = %5) -> (!tile.tile<f32[1]>) : i64 {
      %19, %20 = tile.range %0, %3, %17 axis=#tile.axis<@chunk2> : i64, i64
      %21 = tile.load %x, %2 starts(%19) steps(%1) axes=[0] : !tile.tile<f32[@chunk2]>
      %d = tile.map sub(%21, %14) : !tile.tile<f32[@chunk2]>
      %22 = tile.map mul(%d, %d) : !tile.tile<f32[@chunk2]>
      %23 = tile.reduce %22 kind="add" axis=0 : !tile.tile<f32[1]>
      %24 = tile.map add(%18, %23) : !tile.tile<f32[1]>
      scf.yield %24 : !tile.tile<f32[1]>
    }
    %25 = tile.view %16 axes=[] : f32
    %26 = tile.count %0, %3 axis=#tile.axis<@chunk3> : i64
    scf.for %27 = %0 to %26 step %1 : i64 {
      %28, %29 = tile.range %0, %3, %27 axis=#tile.axis<@chunk3> : i64, i64
      %30 = tile.load %x, %2 starts(%28) steps(%1) axes=[0] : !tile.tile<f32[@chunk3]>
      %d_1 = tile.map sub(%30, %14) : !tile.tile<f32[@chunk3]>
      %31 = tile.map div(%d_1, %25) : !tile.tile<f32[@chunk3]>
      tile.store %y, %31 starts(%28) steps(%1) axes=[0]
    }
  }
  func.return
}
