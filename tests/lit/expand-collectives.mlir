// RUN: tilec opt %s -p expand-collectives | filecheck %s

// A scan of 100 elements has room for 128, so it takes 7 doublings.
// CHECK-LABEL: func.func @ranked(
// CHECK-NOT:   tile.scan
// CHECK:       [[STEPS:%\w+]] = tile.constant value="7"
// CHECK:       scf.for {{.*}} to [[STEPS]] {{.*}} iter_args([[LATER:%\w+]] =
// CHECK:       [[EARLIER:%\w+]] = tile.load [[LATER]]
// CHECK:       tile.map add([[EARLIER]], [[LATER]])
func.func @ranked(%x: !tile.tensor<f32["M", 100] unit 1 align 16 mappable>, %sums: !tile.tensor<f32["M", 100] unit 1 align 16 mappable>, %ordered: !tile.tensor<f32["M", 100] unit 1 align 16 mappable>, %M: i64) attributes {names = ["x", "sums", "ordered", "M"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  tile.stage label="ranked" warps=16 sizes=#tile.extents<@m = 32> padded=#tile.extents<@m = 32, 100 = 128> {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      %x_tile = tile.load %x, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[@m, 100]>
      %0 = tile.scan sources(%x_tile) axis=1 reverse=0 {
      ^bb0(%1: f32, %2: f32):
        %3 = tile.map add(%1, %2) : f32
        tile.yield values(%3)
      } : !tile.tile<f32[@m, 100]>
      tile.store %sums, %0 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1]
    }
  }
  func.return
}
