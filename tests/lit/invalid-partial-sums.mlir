// RUN: not tilec opt %s 2>&1 | filecheck %s

// Split-K within a cluster, and stream-K.

// CHECK: error: tile.stage: split_k and stream_k exclude each other
func.func @both(%n: i64) attributes {names = ["n"]} {
  tile.stage label="both" warps=8 split_k=2 stream_k=unit {
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
  }
  func.return
}
// -----
// CHECK: error: sm.cluster_sum: it needs a stage with `split_k`
func.func @alone(%n: i64) attributes {names = ["n"]} {
  tile.stage label="alone" warps=8 resident=1 {
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    %inbox = sm.inbox : !sm.shared<u32[4, 1, 8, 32]>
    %f, %t = sm.cluster_sum inbox(%inbox) parts(%part) : i1, !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
  }
  func.return
}
// -----
// CHECK: error: sm.cluster_sum: the inboxes are too few for the warps
func.func @too_few(%n: i64) attributes {names = ["n"]} {
  tile.stage label="too_few" warps=8 split_k=2 {
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    %inbox = sm.inbox : !sm.shared<u32[2, 1, 8, 32]>
    %f, %t = sm.cluster_sum inbox(%inbox) parts(%part) : i1, !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
  }
  func.return
}
// -----
// CHECK: error: sm.cluster_sum: warps that finish in different blocks cannot meet
func.func @barrier(%n: i64) attributes {names = ["n"]} {
  tile.stage label="barrier" warps=8 split_k=2 {
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    %inbox = sm.inbox : !sm.shared<u32[4, 1, 8, 32]>
    %f, %t = sm.cluster_sum inbox(%inbox) parts(%part) : i1, !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    scf.if %f {
      sm.barrier
    }
  }
  func.return
}
// -----
// CHECK: error: sm.stream_sum: its counters must be `zeroed`
func.func @dirty(%n: i64) attributes {names = ["n"]} {
  %w = sm.workspace %n words=2048 : !sm.workspace
  tile.stage label="dirty" warps=8 stream_k=unit {
    %part = tile.constant value="1.0" : !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
    %f, %t = sm.stream_sum %n, %n, %n, %n workspace(%w) counters(%w) parts(%part) : i1, !tile.tile<f32[128, 16], "t8:4 r2 t8:32, r2 t4:1 r2">
  }
  func.return
}
