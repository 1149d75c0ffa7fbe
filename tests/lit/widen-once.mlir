// RUN: tilec opt %s -p widen-once | filecheck %s

// Each of 64 tiles of queries would widen all the keys.
// CHECK:      %[[WIDE:.*]] = tile.temp {{.*}}bf16[65536, 64]
// CHECK-NEXT: tile.stage label="wide_k"
// CHECK:      %[[K:.*]] = tile.load %k
// CHECK-NEXT: %[[CAST:.*]] = tile.map cast(%[[K]])
// CHECK-NEXT: tile.store %[[WIDE]], %[[CAST]]
// CHECK:      tile.stage label="f"
// CHECK-NOT:  tile.load %k
// CHECK:      %[[KEYS:.*]] = tile.load %[[WIDE]]
// CHECK-NEXT: tile.view %[[KEYS]]
builtin.module {
  func.func @f(%q: !tile.tensor<bf16[8192, 64]>, %k: !tile.tensor<f8e4m3[65536, 64]>, %v: !tile.tensor<bf16[65536, 64]>, %o: !tile.tensor<f32[8192, 64]>) attributes {names = ["q", "k", "v", "o"], roles = ["in", "in", "in", "out"]} {
    tile.stage label="f" {
      %0 = tile.constant value="0" : i64
      %1 = tile.constant value="8192" : i64
      %2 = tile.count %0, %1 axis=#tile.axis<@m> : i64
      tile.grid %2 {
      ^bb0(%m: i64):
        %m_start, %m_stop = tile.range %0, %1, %m axis=#tile.axis<@m> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, 64]>
        %3 = tile.constant value="0" : i64
        %4 = tile.constant value="65536" : i64
        %5 = tile.count %3, %4 axis=#tile.axis<@n> : i64
        %6 = tile.constant value="1" : i64
        %acc_1 = scf.for %n = %3 to %5 step %6 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, 64]>) : i64 {
          %n_start, %n_stop = tile.range %3, %4, %n axis=#tile.axis<@n> : i64, i64
          %7 = tile.constant value="1" : i64
          %8 = tile.constant value="0" : i64
          %9 = tile.constant value="0.0" : bf16
          %10 = tile.load %q, %9 starts(%m_start, %8) steps(%7, %7) axes=[0, 1] : !tile.tile<bf16[@m, 64]>
          %11 = tile.constant value="0.0" : f8E4M3FN
          %12 = tile.load %k, %11 starts(%n_start, %8) steps(%7, %7) axes=[0, 1] : !tile.tile<f8e4m3[@n, 64]>
          %13 = tile.map cast(%12) : !tile.tile<bf16[@n, 64]>
          %14 = tile.view %13 axes=[1, 0] : !tile.tile<bf16[64, @n]>
          %15 = tile.dot %10, %14 : !tile.tile<f32[@m, @n]>
          %16 = tile.map cast(%15) : !tile.tile<bf16[@m, @n]>
          %17 = tile.load %v, %9 starts(%n_start, %8) steps(%7, %7) axes=[0, 1] : !tile.tile<bf16[@n, 64]>
          %18 = tile.dot %16, %17 : !tile.tile<f32[@m, 64]>
          %acc_3 = tile.map add(%acc_2, %18) : !tile.tile<f32[@m, 64]>
          scf.yield %acc_3 : !tile.tile<f32[@m, 64]>
        }
        tile.store %o, %acc_1 starts(%m_start, %3) steps(%6, %6) axes=[0, 1]
      }
    }
    func.return
  }
}
