// RUN: tilec opt %s -p expand-scaled-dots | filecheck %s

// A stage of its own decodes the left tensor. The right operand is decoded as it lies, and transposed last.
// CHECK-LABEL: func.func @matrices(
// CHECK:       regroups = "repeat"
// CHECK:       tile.store %[[TEMP:[0-9]*]],
// CHECK:       tile.stage label="matrices"
// CHECK:       %[[A:.*]] = tile.load %[[TEMP]], {{.*}} : !tile.tile<f16[@m, 64]>
// CHECK:       %[[B:.*]] = tile.map mul({{.*}}) : !tile.tile<f16[@n, 64]>
// CHECK-NEXT:  %[[TURNED:.*]] = tile.view {{.*}}%[[B]]
// CHECK-NEXT:  tile.dot {{.*}}%[[A]]{{.*}}%[[TURNED]]
func.func @matrices(%a: !tile.tensor<u8["M", 32] unit 1 align 16 mappable>, %sa: !tile.tensor<f8e4m3["M", 4] unit 1 align 4>, %b: !tile.tensor<u8["N", 32] unit 1 align 16 mappable>, %sb: !tile.tensor<f8e4m3["N", 4] unit 1 align 4>, %c: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["a", "sa", "b", "sb", "c", "M", "N"], target = "sm_90a"} {
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %N_1 = tile.assume %N low=32769 high=268435456 divisor=16 : i64
  tile.stage label="matrices" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %n_tiles = tile.count %c0_1, %N_1 axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %N_1, %n axis=#tile.axis<@n> : i64, i64
        %c1 = tile.constant value="1" : i64
        %c0_2 = tile.constant value="0" : i64
        %zero_ui8 = tile.constant value="0" : ui8
        %a_tile = tile.load %a, %zero_ui8 starts(%m_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<u8[@m, 32]>
        %0 = tile.repack %a_tile : !tile.tile<f4e2m1[@m, 64]>
        %zero_f8E4M3FN = tile.constant value="0.0" : f8E4M3FN
        %sa_tile = tile.load %sa, %zero_f8E4M3FN starts(%m_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f8e4m3[@m, 4]>
        %b_tile = tile.load %b, %zero_ui8 starts(%n_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<u8[@n, 32]>
        %1 = tile.repack %b_tile : !tile.tile<f4e2m1[@n, 64]>
        %2 = tile.view %1 axes=[1, 0] : !tile.tile<f4e2m1[64, @n]>
        %sb_tile = tile.load %sb, %zero_f8E4M3FN starts(%n_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f8e4m3[@n, 4]>
        %3 = tile.view %sb_tile axes=[1, 0] : !tile.tile<f8e4m3[4, @n]>
        %4 = tile.scaled_dot %0, %sa_tile, %2, %3 : !tile.tile<f32[@m, @n]>
        tile.store %c, %4 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// A product with one column does not take the tensor cores.
// CHECK-LABEL: func.func @vector(
// CHECK:       tile.map dot_fp4({{.*}}) : !tile.tile<i32[@m, 8]>
// CHECK-NOT:   tile.dot
func.func @vector(%a: !tile.tensor<u8["M", 32] unit 1 align 16 mappable>, %sa: !tile.tensor<f8e4m3["M", 4] unit 1 align 4>, %x: !tile.tensor<u8[1, 32] unit 1 align 16 mappable>, %sx: !tile.tensor<f8e4m3[4, 1] unit 0 align 16 mappable>, %y: !tile.tensor<f32["M", 1] unit 0 align 16 mappable>, %M: i64) attributes {names = ["a", "sa", "x", "sx", "y", "M"], target = "sm_90a"} {
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  tile.stage label="vector" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      %c1 = tile.constant value="1" : i64
      %c0_1 = tile.constant value="0" : i64
      %zero_ui8 = tile.constant value="0" : ui8
      %a_tile = tile.load %a, %zero_ui8 starts(%m_start, %c0_1) steps(%c1, %c1) axes=[0, 1] : !tile.tile<u8[@m, 32]>
      %0 = tile.repack %a_tile : !tile.tile<f4e2m1[@m, 64]>
      %zero_f8E4M3FN = tile.constant value="0.0" : f8E4M3FN
      %sa_tile = tile.load %sa, %zero_f8E4M3FN starts(%m_start, %c0_1) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f8e4m3[@m, 4]>
      %x_tile = tile.load %x, %zero_ui8 starts(%c0_1, %c0_1) steps(%c1, %c1) axes=[0, 1] : !tile.tile<u8[1, 32]>
      %1 = tile.repack %x_tile : !tile.tile<f4e2m1[1, 64]>
      %2 = tile.view %1 axes=[1, 0] : !tile.tile<f4e2m1[64, 1]>
      %sx_tile = tile.load %sx, %zero_f8E4M3FN starts(%c0_1, %c0_1) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f8e4m3[4, 1]>
      %3 = tile.scaled_dot %0, %sa_tile, %2, %sx_tile : !tile.tile<f32[@m, 1]>
      tile.store %y, %3 starts(%m_start, %c0_1) steps(%c1, %c1) axes=[0, 1]
    }
  }
  func.return
}

// -----

// A whole axis of unknown length is unpacked by a gather.
// CHECK-LABEL: func.func @whole_axis(
// CHECK-NOT:   tile.repack
// CHECK:       tile.load %x,{{.*}} : !tile.tile<u8["2 * N"]>
func.func @whole_axis(%x: !tile.tensor<u8["N"] unit 0 align 16 mappable>, %y: !tile.tensor<f32["2 * N"] unit 0 align 16 mappable>, %N: i64) attributes {names = ["x", "y", "N"], target = "sm_90a"} {
  %N_1 = tile.assume %N low=98305 high=114688 divisor=16 : i64
  tile.stage label="whole_axis" {
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %zero_ui8 = tile.constant value="0" : ui8
    %x_tile = tile.load %x, %zero_ui8 starts(%c0) steps(%c1) axes=[0] : !tile.tile<u8["N"]>
    %0 = tile.repack %x_tile : !tile.tile<f4e2m1["2 * N"]>
    %1 = tile.map cast(%0) : !tile.tile<f32["2 * N"]>
    tile.store %y, %1 starts(%c0) steps(%c1) axes=[0]
  }
  func.return
}

// -----

// A long sum becomes eight steps of 128, which add to the total that was there, and a last one of 64.
// CHECK-LABEL: func.func @deep(
// CHECK:       %[[START:.*]] = tile.load %c,
// CHECK:       scf.for {{.*}} iter_args(%{{.*}} = %[[START]])
// CHECK:       tile.load %b,{{.*}} : !tile.tile<u8[@n, 64]>
// CHECK:       tile.load %sb,{{.*}} : !tile.tile<f8e4m3[@n, 8]>
// CHECK:       scf.yield
// CHECK:       tile.load %b,{{.*}} : !tile.tile<u8[@n, 32]>
// CHECK:       tile.load %sb,{{.*}} : !tile.tile<f8e4m3[@n, 4]>
func.func @deep(%a: !tile.tensor<u8["M", 544] unit 1 align 16 mappable>, %sa: !tile.tensor<f8e4m3["M", 68] unit 1 align 4>, %b: !tile.tensor<u8["N", 544] unit 1 align 16 mappable>, %sb: !tile.tensor<f8e4m3["N", 68] unit 1 align 4>, %c: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["a", "sa", "b", "sb", "c", "M", "N"], target = "sm_90a"} {
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %N_1 = tile.assume %N low=32769 high=268435456 divisor=16 : i64
  tile.stage label="deep" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %n_tiles = tile.count %c0_1, %N_1 axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %N_1, %n axis=#tile.axis<@n> : i64, i64
        %c1 = tile.constant value="1" : i64
        %zero_f32 = tile.constant value="0.0" : f32
        %c_tile = tile.load %c, %zero_f32 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[@m, @n]>
        %c0_2 = tile.constant value="0" : i64
        %zero_ui8 = tile.constant value="0" : ui8
        %a_tile = tile.load %a, %zero_ui8 starts(%m_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<u8[@m, 544]>
        %0 = tile.repack %a_tile : !tile.tile<f4e2m1[@m, 1088]>
        %zero_f8E4M3FN = tile.constant value="0.0" : f8E4M3FN
        %sa_tile = tile.load %sa, %zero_f8E4M3FN starts(%m_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f8e4m3[@m, 68]>
        %b_tile = tile.load %b, %zero_ui8 starts(%n_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<u8[@n, 544]>
        %1 = tile.repack %b_tile : !tile.tile<f4e2m1[@n, 1088]>
        %2 = tile.view %1 axes=[1, 0] : !tile.tile<f4e2m1[1088, @n]>
        %sb_tile = tile.load %sb, %zero_f8E4M3FN starts(%n_start, %c0_2) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f8e4m3[@n, 68]>
        %3 = tile.view %sb_tile axes=[1, 0] : !tile.tile<f8e4m3[68, @n]>
        %4 = tile.scaled_dot %0, %sa_tile, %2, %3 : !tile.tile<f32[@m, @n]>
        %5 = tile.map add(%c_tile, %4) : !tile.tile<f32[@m, @n]>
        tile.store %c, %5 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}
