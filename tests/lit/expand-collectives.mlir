// RUN: tilec opt %s -p expand-collectives | filecheck %s

// 100 elements are padded to 128, so a flag keeps the padding out of a scan that starts there.
// CHECK-LABEL: func.func @backwards(
// CHECK:       tile.scan sources(%{{.*}}, %{{.*}}) axis=0 reverse=1
// CHECK-NEXT:  ^bb{{.*}}(%[[EARLIER:.*]]: f32, %[[REAL:.*]]: i1, %[[LATER:.*]]: f32, %{{.*}}: i1)
// CHECK-NEXT:  %[[SUM:.*]] = tile.map add(%[[EARLIER]], %[[LATER]])
// CHECK-NEXT:  tile.map select(%[[REAL]], %[[SUM]], %[[LATER]])
func.func @backwards(%x: !tile.tensor<f32["M", 100] unit 1 align 16 mappable>, %y: !tile.tensor<f32["M", 100] unit 1 align 16 mappable>, %M: i64) attributes {names = ["x", "y", "M"], target = "sm_90a"} {
  %0 = tile.constant value="0.0" : f32
  %1 = tile.constant value="0" : i64
  %2 = tile.constant value="1" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  tile.stage label="backwards" warps=4 sizes=#tile.extents<> padded=#tile.extents<100 = 128> {
    tile.grid %M_1 {
    ^bb0(%m: i64):
      %3 = tile.load %x, %0 starts(%m, %1) steps(%2, %2) axes=[-1, 0] : !tile.tile<f32[100]>
      %4 = tile.scan sources(%3) axis=0 reverse=1 {
      ^bb0(%5: f32, %6: f32):
        %7 = tile.map add(%5, %6) : f32
        tile.yield values(%7)
      } : !tile.tile<f32[100]>
      tile.store %y, %4 starts(%m, %1) steps(%2, %2) axes=[-1, 0]
    }
  }
  func.return
}

// -----

// A fold is the last element of a scan.
// CHECK-LABEL: func.func @last_set(
// CHECK-NOT:   tile.fold
// CHECK:       %[[SCAN:.*]] = tile.scan
// CHECK:       tile.load %[[SCAN]], {{.*}} : !tile.tile<i32[1]>
func.func @last_set(%x: !tile.tensor<i32["M", 100] unit 1 align 16 mappable>, %y: !tile.tensor<i32["M"] unit 0 align 16 mappable>, %M: i64) attributes {names = ["x", "y", "M"], target = "sm_90a"} {
  %0 = tile.constant value="7" : i32
  %1 = tile.constant value="0" : i32
  %2 = tile.constant value="0" : i64
  %3 = tile.constant value="1" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  tile.stage label="last_set" warps=4 sizes=#tile.extents<> padded=#tile.extents<100 = 128> {
    tile.grid %M_1 {
    ^bb0(%m: i64):
      %4 = tile.load %x, %1 starts(%m, %2) steps(%3, %3) axes=[-1, 0] : !tile.tile<i32[100]>
      %5 = tile.fold sources(%4) empty(%0) axis=0 {
      ^bb0(%6: i32, %7: i32):
        %8 = tile.constant value="0" : i32
        %9 = tile.map ne(%7, %8) : i1
        %10 = tile.map select(%9, %7, %6) : i32
        tile.yield values(%10)
      } : !tile.tile<i32[1]>
      %11 = tile.view %5 axes=[] : i32
      tile.store %y, %11 starts(%m) steps(%3) axes=[-1]
    }
  }
  func.return
}
