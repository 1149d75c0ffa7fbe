// RUN: tilec opt %s -p place-partial-sums | filecheck %s

// Each of 4 blocks finishes 2 warps' rows. So small an inbox has memory of its own.
// CHECK-LABEL: func.func @small(
// CHECK:       [[INBOX:%\w+]] = sm.inbox : !sm.shared<u32[2, 3, 8, 32]>
// CHECK-NEXT:  sm.open_channels
// CHECK-NEXT:  sm.await_cluster
// CHECK:       sm.cluster_sum inbox([[INBOX]])
func.func @small(%c: !tile.tensor<f32[128, 16] unit 1 align 16>, %n: i64) attributes {names = ["c", "n"], target = "sm_90a"} {
  tile.stage blocks(%n) label="small" warps=8 resident=1 split_k=4 {
    %ring = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    sm.open_channels
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    %finishes, %total = sm.cluster_sum parts(%part) : i1, !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    scf.if %finishes {
      tile.store %c, %total starts(%n, %n) steps(%n, %n) axes=[0, 1]
    }
  }
  func.return
}

// CHECK-LABEL: func.func @large(
// CHECK:       sm.inbox over(%ring) : !sm.shared<u32[3, 2, 128, 32]>
func.func @large(%c: !tile.tensor<f32[128, 256] unit 1 align 16>, %n: i64) attributes {names = ["c", "n"], target = "sm_90a"} {
  tile.stage blocks(%n) label="large" warps=8 resident=1 split_k=3 {
    %ring = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    sm.open_channels
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
    %finishes, %total = sm.cluster_sum parts(%part) : i1, !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
    scf.if %finishes {
      tile.store %c, %total starts(%n, %n) steps(%n, %n) axes=[0, 1]
    }
  }
  func.return
}

// A reduction across warps keeps all 8 in the first block, which has room for one sender at a time.
// CHECK-LABEL: func.func @funnel(
// CHECK:       sm.inbox over(%ring) : !sm.shared<u32[8, 1, 128, 32]>
func.func @funnel(%c: !tile.tensor<f32[128, 256] unit 1 align 16>, %n: i64) attributes {names = ["c", "n"], target = "sm_90a"} {
  tile.stage blocks(%n) label="funnel" warps=8 resident=1 split_k=3 {
    %ring = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    sm.open_channels
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
    %finishes, %total = sm.cluster_sum parts(%part) : i1, !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
    scf.if %finishes {
      %top = tile.reduce %total kind="max" axis=0 : !tile.tile<f32[1, 256], "-, r2 t4:1 r32">
      tile.store %c, %total starts(%n, %n) steps(%n, %n) axes=[0, 1]
    }
  }
  func.return
}

// CHECK-LABEL: func.func @stream(
// CHECK:       [[ROWS:%\w+]] = sm.workspace {{%\w+}} words=2048 :
// CHECK-NEXT:  [[COUNTERS:%\w+]] = sm.workspace {{%\w+}} words=256 zeroed
// CHECK:       sm.stream_sum {{.*}} workspace([[ROWS]]) counters([[COUNTERS]])
func.func @stream(%c: !tile.tensor<f32[128, 16] unit 1 align 16>, %n: i64) attributes {names = ["c", "n"], target = "sm_90a"} {
  tile.stage blocks(%n) label="stream" warps=8 resident=1 stream_k=unit {
    %ring = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    sm.open_channels
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    %finishes, %total = sm.stream_sum %n, %n, %n, %n parts(%part) : i1, !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    scf.if %finishes {
      tile.store %c, %total starts(%n, %n) steps(%n, %n) axes=[0, 1]
    }
  }
  func.return
}
