// RUN: tilec opt %s -p plan-shared-memory | filecheck %s

// CHECK-LABEL: func.func @reuse
// CHECK:       shared_bytes=8192
func.func @reuse() attributes {names = []} {
  tile.stage label="reuse" warps=4 {
    %t = tile.constant value="1.0" : !tile.tile<f32[1024]>
    // CHECK: %a = sm.to_shared %t offset=0
    // CHECK: %b = sm.to_shared %t offset=4096
    %a = sm.to_shared %t : !sm.shared<f32[1024]>
    %b = sm.to_shared %t : !sm.shared<f32[1024]>
    %x = sm.from_shared %a : !tile.tile<f32[1024]>
    // The first is dead by now, and the second is not.
    // CHECK: %c = sm.to_shared %t offset=0
    %c = sm.to_shared %t : !sm.shared<f32[1024]>
    %y = sm.from_shared %b : !tile.tile<f32[1024]>
    %z = sm.from_shared %c : !tile.tile<f32[1024]>
  }
  func.return
}

// A ring of 8 does not fit, and is cut to the 4 that do.
// CHECK-LABEL: func.func @shortened
// CHECK:       sm.channel slots=4 least=2 barriers=229376 offset=131072
// CHECK:       sm.channel slots=4 least=2 barriers=229440 offset=0
func.func @shortened() attributes {names = []} {
  tile.stage label="shortened" warps=8 {
    %a = sm.channel slots=4 least=2 : !sm.channel<bf16[128, 64] swizzle 128>
    %b = sm.channel slots=8 least=2 : !sm.channel<bf16[64, 256] swizzle 128>
    %staging = sm.staging : !sm.shared<u8[8, 2, 16, 128] swizzle 128>
  }
  func.return
}

// Two blocks fit once the ring is cut; of four that cannot be cut, three fit, and the grid shrinks with them.
// CHECK-LABEL: func.func @resident
// CHECK:       label="two" warps=4 resident=2
// CHECK:       sm.channel slots=3
// CHECK:       %[[SMS:.*]] = sm.query what="multiprocessors"
// CHECK:       %[[THREE:.*]] = tile.constant value="3"
// CHECK:       %[[CLUSTERS:.*]] = tile.map mul(%[[SMS]], %[[THREE]])
// CHECK:       %[[MOST:.*]] = tile.map mul(%[[CLUSTERS]], %{{.*}})
// CHECK:       %[[FEWER:.*]] = tile.map min(%blocks, %[[MOST]])
// CHECK:       tile.stage blocks(%[[FEWER]]) label="four" warps=2 resident=3
func.func @resident() attributes {names = []} {
  tile.stage label="two" warps=4 resident=2 {
    %a = sm.channel slots=8 least=2 : !sm.channel<bf16[64, 256] swizzle 128>
  }
  %blocks = tile.constant value="528" : i64
  tile.stage blocks(%blocks) label="four" warps=2 resident=4 {
    %step = sm.query what="blocks" : i64
    %a = sm.channel slots=2 least=2 : !sm.channel<bf16[64, 256] swizzle 128>
  }
  func.return
}
