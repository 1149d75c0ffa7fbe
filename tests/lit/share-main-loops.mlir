// RUN: tilec opt %s -p share-main-loops | filecheck %s

// Split-K launches a cluster for each tile. Only the first share starts from the initial value.
// CHECK-LABEL: func.func @split(
// CHECK:       [[ALL:%\w+]] = tile.map mul(%tiles,
// CHECK:       tile.stage blocks([[ALL]])
// CHECK-NOT:   scf.for
// CHECK:       [[FIRST:%\w+]] = tile.map select({{%\w+}}, %ones,
// CHECK-NEXT:  %acc = scf.for {{.*}} iter_args(%sum = [[FIRST]])
// CHECK:       [[DONE:%\w+]], [[TOTAL:%\w+]] = sm.cluster_sum parts(%acc)
// CHECK-NEXT:  scf.if [[DONE]] {
// CHECK-NEXT:  tile.store %c, [[TOTAL]]
func.func @split(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", 64] unit 1 align 16 mappable>, %c: !tile.tensor<f32["M", 64] unit 1 align 16 mappable>, %M: i64, %K: i64) attributes {names = ["a", "b", "c", "M", "K"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  %zero = tile.constant value="0.0" : bf16
  %M_1 = tile.assume %M low=1 high=4096 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=4096 divisor=1 : i64
  %tiles = tile.map cdiv(%M_1, %c64) : i64
  %steps = tile.map cdiv(%K_1, %c64) : i64
  tile.stage blocks(%c1) label="split" warps=4 resident=1 split_k=3 {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    scf.for %t = %block to %tiles step %blocks : i64 {
      %m = tile.map mul(%t, %c64) : i64
      %ones = tile.constant value="1.0" : !tile.tile<f32[64, 64]>
      %acc = scf.for %k = %c0 to %steps step %c1 iter_args(%sum = %ones) -> (!tile.tile<f32[64, 64]>) : i64 {
        %start = tile.map mul(%k, %c64) : i64
        %x = tile.load %a, %zero starts(%m, %start) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<bf16[64, 64]>
        %y = tile.load %b, %zero starts(%start, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<bf16[64, 64]>
        %new = tile.dot %x, %y addend(%sum) unit="wgmma" : !tile.tile<f32[64, 64]>
        scf.yield %new : !tile.tile<f32[64, 64]>
      }
      tile.store %c, %acc starts(%m, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
    } {grid}
  }
  func.return
}

// Stream-K keeps one loop over whole tiles and pieces, with one main loop in it.
// CHECK-LABEL: func.func @stream(
// CHECK:       sm.query what="multiprocessors"
// CHECK:       tile.stage
// CHECK:       scf.for
// CHECK:       %acc = scf.for
// CHECK-NOT:   scf.for
// CHECK:       [[DONE:%\w+]], [[TOTAL:%\w+]] = sm.stream_sum {{.*}} parts(%acc)
// CHECK-NEXT:  scf.if [[DONE]] {
// CHECK-NEXT:  tile.store %c, [[TOTAL]]
// CHECK:       } {grid}
func.func @stream(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", 64] unit 1 align 16 mappable>, %c: !tile.tensor<f32["M", 64] unit 1 align 16 mappable>, %M: i64, %K: i64) attributes {names = ["a", "b", "c", "M", "K"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  %zero = tile.constant value="0.0" : bf16
  %M_1 = tile.assume %M low=1 high=4096 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=4096 divisor=1 : i64
  %tiles = tile.map cdiv(%M_1, %c64) : i64
  %steps = tile.map cdiv(%K_1, %c64) : i64
  tile.stage blocks(%c1) label="stream" warps=4 resident=1 stream_k=unit {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    scf.for %t = %block to %tiles step %blocks : i64 {
      %m = tile.map mul(%t, %c64) : i64
      %ones = tile.constant value="1.0" : !tile.tile<f32[64, 64]>
      %acc = scf.for %k = %c0 to %steps step %c1 iter_args(%sum = %ones) -> (!tile.tile<f32[64, 64]>) : i64 {
        %start = tile.map mul(%k, %c64) : i64
        %x = tile.load %a, %zero starts(%m, %start) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<bf16[64, 64]>
        %y = tile.load %b, %zero starts(%start, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<bf16[64, 64]>
        %new = tile.dot %x, %y addend(%sum) unit="wgmma" : !tile.tile<f32[64, 64]>
        scf.yield %new : !tile.tile<f32[64, 64]>
      }
      tile.store %c, %acc starts(%m, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
    } {grid}
  }
  func.return
}
