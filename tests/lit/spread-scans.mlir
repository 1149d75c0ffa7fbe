// RUN: tilec opt %s -p spread-scans | filecheck %s

// A block takes a ticket, posts its chunk's total, and waits for the earlier ones of its window.
// CHECK-LABEL: func.func @prefix_sum(
// CHECK:       %mailbox = tile.temp label="mailbox" mailbox=unit
// CHECK:       tile.grid
// CHECK-NOT:   scf.for
// CHECK:       tile.atomic %mailbox
// CHECK:       tile.scan
// CHECK:       tile.store %mailbox
// CHECK:       tile.load %mailbox, {{.*}} : !tile.tile<u64[256, 1]>
// CHECK:       tile.scan
// CHECK:       tile.store %mailbox
// CHECK:       tile.store %y
func.func @prefix_sum(%x: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %0 = tile.constant value="0.0" : f32
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0" : i64
  %N_1 = tile.assume %N low=917505 high=1048576 divisor=16 : i64
  tile.stage label="prefix_sum" {
    %3 = tile.count %2, %N_1 axis=#tile.axis<@chunk1> : i64
    %4 = tile.constant value="0.0" : !tile.tile<f32[1]>
    %5 = scf.for %6 = %2 to %3 step %1 iter_args(%7 = %4) -> (!tile.tile<f32[1]>) : i64 {
      %8, %9 = tile.range %2, %N_1, %6 axis=#tile.axis<@chunk1> : i64, i64
      %10 = tile.load %x, %0 starts(%8) steps(%1) axes=[0] : !tile.tile<f32[@chunk1]>
      %11 = tile.scan sources(%10) axis=0 reverse=0 chunked=unit {
      ^bb0(%12: f32, %13: f32):
        %14 = tile.map add(%12, %13) : f32
        tile.yield values(%14)
      } : !tile.tile<f32[@chunk1]>
      %15 = tile.map gt(%6, %2) : i1
      %16 = tile.map add(%7, %11) : !tile.tile<f32[@chunk1]>
      %17 = tile.map select(%15, %16, %11) : !tile.tile<f32[@chunk1]>
      %18 = tile.map sub(%9, %8) : i64
      %19 = tile.map sub(%18, %1) : i64
      %20 = tile.load %17, %0 starts(%19) steps(%1) axes=[0] : !tile.tile<f32[1]>
      tile.store %y, %17 starts(%8) steps(%1) axes=[0]
      scf.yield %20 : !tile.tile<f32[1]>
    }
  }
  func.return
}

// -----

// Enough rows fill the GPU as they are.
// CHECK-LABEL: func.func @row_cumsum(
// CHECK-NOT:   mailbox
// CHECK:       scf.for
func.func @row_cumsum(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0.0" : f32
  %M_1 = tile.assume %M low=513 high=1024 divisor=1 : i64
  %N_1 = tile.assume %N low=917505 high=1048576 divisor=16 : i64
  tile.stage label="row_cumsum" {
    %3 = tile.count %0, %M_1 axis=#tile.axis<@m> : i64
    %4 = tile.count %0, %N_1 axis=#tile.axis<@chunk1> : i64
    tile.grid %3 {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      %5 = tile.constant value="0.0" : !tile.tile<f32[@m, 1]>
      %6 = scf.for %7 = %0 to %4 step %1 iter_args(%8 = %5) -> (!tile.tile<f32[@m, 1]>) : i64 {
        %9, %10 = tile.range %0, %N_1, %7 axis=#tile.axis<@chunk1> : i64, i64
        %11 = tile.load %x, %2 starts(%m_start, %9) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@m, @chunk1]>
        %12 = tile.scan sources(%11) axis=1 reverse=0 chunked=unit {
        ^bb0(%13: f32, %14: f32):
          %15 = tile.map add(%13, %14) : f32
          tile.yield values(%15)
        } : !tile.tile<f32[@m, @chunk1]>
        %16 = tile.map gt(%7, %0) : i1
        %17 = tile.map add(%8, %12) : !tile.tile<f32[@m, @chunk1]>
        %18 = tile.map select(%16, %17, %12) : !tile.tile<f32[@m, @chunk1]>
        %19 = tile.map sub(%10, %9) : i64
        %20 = tile.map sub(%19, %1) : i64
        %21 = tile.load %18, %2 starts(%0, %20) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@m, 1]>
        tile.store %y, %18 starts(%m_start, %9) steps(%1, %1) axes=[0, 1]
        scf.yield %21 : !tile.tile<f32[@m, 1]>
      }
    }
  }
  func.return
}
