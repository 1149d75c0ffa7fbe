// RUN: tilec opt %s -p split-products | filecheck %s

// The parts of `b` lie as it does, by columns. The smallest products come first, and the sum stays outside.
// CHECK-LABEL: func.func @large
// CHECK:       tile.load %a,
// CHECK:       tile.store %a_part2
// CHECK:       tile.atomic {{.*}} kind="max"
// CHECK:       tile.load %b, {{.*}} axes=[1, 0]
// CHECK:       scf.if
// CHECK:       %[[A0:.*]] = tile.load %a_part0
// CHECK:       %[[A2:.*]] = tile.load %a_part2
// CHECK:       %[[B0:.*]] = tile.load %b_part0, {{.*}} axes=[1, 0]
// CHECK:       tile.dot %[[A2]], %[[B0]] promoted
// CHECK:       %[[STEP:.*]] = tile.dot %[[A0]], %[[B0]] addend
// CHECK-NEXT:  tile.map add(%acc, %[[STEP]])
// CHECK:       scf.if
// CHECK-NEXT:  } else {
// CHECK:       tile.load %a,
// CHECK:       tile.dot {{.*}} addend
func.func @large(%a: !tile.tensor<f32[2048, 2048] unit 1 align 16 mappable>, %b: !tile.tensor<f32[2048, 2048] unit 0 align 16 mappable>, %c: !tile.tensor<f32[2048, 2048] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %side = tile.constant value="2048" : i64
  %fill = tile.constant value="0.0" : f32
  tile.stage label="large" {
    %rows = tile.count %0, %side axis=#tile.axis<@m> : i64
    %columns = tile.count %0, %side axis=#tile.axis<@n> : i64
    %steps = tile.count %0, %side axis=#tile.axis<@k> : i64
    tile.grid %rows {
    ^bb0(%m: i64):
      %m0, %m1 = tile.range %0, %side, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %columns {
      ^bb0(%n: i64):
        %n0, %n1 = tile.range %0, %side, %n axis=#tile.axis<@n> : i64, i64
        %zeros = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %sum = scf.for %k = %0 to %steps step %1 iter_args(%acc = %zeros) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k0, %k1 = tile.range %0, %side, %k axis=#tile.axis<@k> : i64, i64
          %x = tile.load %a, %fill starts(%m0, %k0) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@m, @k]>
          %y = tile.load %b, %fill starts(%k0, %n0) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@k, @n]>
          %new = tile.dot %x, %y addend(%acc) : !tile.tile<f32[@m, @n]>
          scf.yield %new : !tile.tile<f32[@m, @n]>
        }
        tile.store %c, %sum starts(%m0, %n0) steps(%1, %1) axes=[0, 1]
      }
    }
  }
  func.return
}

// The launches would cost more than the tensor cores save.
// CHECK-LABEL: func.func @small
// CHECK-NOT:   bf16
func.func @small(%a: !tile.tensor<f32[256, 256] unit 1 align 16 mappable>, %b: !tile.tensor<f32[256, 256] unit 0 align 16 mappable>, %c: !tile.tensor<f32[256, 256] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %0 = tile.constant value="0" : i64
  %1 = tile.constant value="1" : i64
  %side = tile.constant value="256" : i64
  %fill = tile.constant value="0.0" : f32
  tile.stage label="small" {
    %rows = tile.count %0, %side axis=#tile.axis<@m> : i64
    %columns = tile.count %0, %side axis=#tile.axis<@n> : i64
    %steps = tile.count %0, %side axis=#tile.axis<@k> : i64
    tile.grid %rows {
    ^bb0(%m: i64):
      %m0, %m1 = tile.range %0, %side, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %columns {
      ^bb0(%n: i64):
        %n0, %n1 = tile.range %0, %side, %n axis=#tile.axis<@n> : i64, i64
        %zeros = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %sum = scf.for %k = %0 to %steps step %1 iter_args(%acc = %zeros) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k0, %k1 = tile.range %0, %side, %k axis=#tile.axis<@k> : i64, i64
          %x = tile.load %a, %fill starts(%m0, %k0) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@m, @k]>
          %y = tile.load %b, %fill starts(%k0, %n0) steps(%1, %1) axes=[0, 1] : !tile.tile<f32[@k, @n]>
          %new = tile.dot %x, %y addend(%acc) : !tile.tile<f32[@m, @n]>
          scf.yield %new : !tile.tile<f32[@m, @n]>
        }
        tile.store %c, %sum starts(%m0, %n0) steps(%1, %1) axes=[0, 1]
      }
    }
  }
  func.return
}
