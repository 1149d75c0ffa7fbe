// RUN: tilec opt %s -p fuse-stages | filecheck %s

// The temp goes, its rounding stays, and the consumer takes the producer's ranges.
// CHECK-LABEL: func.func @transposed(
// CHECK-NOT:   tile.temp
// CHECK:       tile.stage label="transposed"
// CHECK:       %[[ROUNDED:.*]] = tile.map cast({{.*}}) : !tile.tile<bf16[@m, @n]>
// CHECK-NOT:   tile.stage
// CHECK-NOT:   tile.load
// CHECK:       tile.view %[[ROUNDED]] axes=[1, 0] : !tile.tile<bf16[@n, @m]>
// CHECK:       tile.store %y, {{.*}} starts(%n_start, %m_start)
func.func @transposed(%x: !tile.tensor<f32["M", "N"]>, %y: !tile.tensor<f32["N", "M"]>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"]} {
  %t = tile.temp label="t" : !tile.tensor<bf16["M", "N"]>
  tile.stage label="transposed" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %M axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M, %m axis=#tile.axis<@m> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %n_tiles = tile.count %c0_1, %N axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %N, %n axis=#tile.axis<@n> : i64, i64
        %c1 = tile.constant value="1" : i64
        %zero_f32 = tile.constant value="0.0" : f32
        %x_tile = tile.load %x, %zero_f32 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[@m, @n]>
        %one_f32 = tile.constant value="1.0" : f32
        %0 = tile.map add(%x_tile, %one_f32) : !tile.tile<f32[@m, @n]>
        %1 = tile.map cast(%0) : !tile.tile<bf16[@m, @n]>
        tile.store %t, %1 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  tile.stage label="transposed" {
    %c0_2 = tile.constant value="0" : i64
    %j_tiles = tile.count %c0_2, %N axis=#tile.axis<@j> : i64
    tile.grid %j_tiles {
    ^bb0(%j: i64):
      %j_start, %j_stop = tile.range %c0_2, %N, %j axis=#tile.axis<@j> : i64, i64
      %c0_3 = tile.constant value="0" : i64
      %i_tiles = tile.count %c0_3, %M axis=#tile.axis<@i:8> : i64
      tile.grid %i_tiles {
      ^bb0(%i: i64):
        %i_start, %i_stop = tile.range %c0_3, %M, %i axis=#tile.axis<@i:8> : i64, i64
        %c1_1 = tile.constant value="1" : i64
        %zero_bf16 = tile.constant value="0.0" : bf16
        %t_tile = tile.load %t, %zero_bf16 starts(%i_start, %j_start) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[@i:8, @j]>
        %2 = tile.view %t_tile axes=[1, 0] : !tile.tile<bf16[@j, @i:8]>
        %3 = tile.map cast(%2) : !tile.tile<f32[@j, @i:8]>
        %c2_f32 = tile.constant value="2.0" : f32
        %4 = tile.map mul(%3, %c2_f32) : !tile.tile<f32[@j, @i:8]>
        tile.store %y, %4 starts(%j_start, %i_start) steps(%c1_1, %c1_1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// t[n + 1] beside t[n] reaches into another iteration's tile, so the stages stay apart and say why.
// CHECK-LABEL: func.func @neighbour(
// CHECK:       tile.temp
// CHECK:       tile.store %t
// CHECK:       tile.stage {{.*}}unfused = "from neighbour: it may read another iteration's tile of `t`"
func.func @neighbour(%x: !tile.tensor<f32["N"]>, %y: !tile.tensor<f32["N"]>, %N: i64) attributes {names = ["x", "y", "N"]} {
  %t = tile.temp label="t" : !tile.tensor<f32["N"]>
  tile.stage label="neighbour" {
    %c0 = tile.constant value="0" : i64
    %n_tiles = tile.count %c0, %N axis=#tile.axis<@n> : i64
    tile.grid %n_tiles {
    ^bb0(%n: i64):
      %n_start, %n_stop = tile.range %c0, %N, %n axis=#tile.axis<@n> : i64, i64
      %c1 = tile.constant value="1" : i64
      %zero_f32 = tile.constant value="0.0" : f32
      %x_tile = tile.load %x, %zero_f32 starts(%n_start) steps(%c1) axes=[0] : !tile.tile<f32[@n]>
      %one_f32 = tile.constant value="1.0" : f32
      %0 = tile.map add(%x_tile, %one_f32) : !tile.tile<f32[@n]>
      tile.store %t, %0 starts(%n_start) steps(%c1) axes=[0]
    }
  }
  tile.stage label="neighbour" {
    %c0_1 = tile.constant value="0" : i64
    %n2_tiles = tile.count %c0_1, %N axis=#tile.axis<@n2> : i64
    tile.grid %n2_tiles {
    ^bb0(%n2: i64):
      %n2_start, %n2_stop = tile.range %c0_1, %N, %n2 axis=#tile.axis<@n2> : i64, i64
      %c1_1 = tile.constant value="1" : i64
      %1 = tile.map add(%n2_start, %c1_1) : i64
      %zero_f32_1 = tile.constant value="0.0" : f32
      %t_tile = tile.load %t, %zero_f32_1 starts(%1) steps(%c1_1) axes=[0] : !tile.tile<f32[@n2]>
      %own = tile.load %t, %zero_f32_1 starts(%n2_start) steps(%c1_1) axes=[0] : !tile.tile<f32[@n2]>
      %sum = tile.map add(%own, %t_tile) : !tile.tile<f32[@n2]>
      tile.store %y, %sum starts(%n2_start) steps(%c1_1) axes=[0]
    }
  }
  func.return
}

// -----

// The stage that the consumer needs stays above, and the one that needs the producer moves below.
// CHECK-LABEL: func.func @reordered(
// CHECK:       tile.store %u
// CHECK:       tile.stage
// CHECK-NOT:   tile.stage
// CHECK:       tile.store %y
// CHECK:       tile.stage
// CHECK:       tile.store %z
func.func @reordered(%x: !tile.tensor<f32["N"]>, %y: !tile.tensor<f32["N"]>, %z: !tile.tensor<f32["N"]>, %N: i64) attributes {names = ["x", "y", "z", "N"]} {
  %t = tile.temp label="t" : !tile.tensor<f32["N"]>
  tile.stage label="reordered" {
    %c0 = tile.constant value="0" : i64
    %n_tiles = tile.count %c0, %N axis=#tile.axis<@n> : i64
    tile.grid %n_tiles {
    ^bb0(%n: i64):
      %n_start, %n_stop = tile.range %c0, %N, %n axis=#tile.axis<@n> : i64, i64
      %c1 = tile.constant value="1" : i64
      %zero_f32 = tile.constant value="0.0" : f32
      %x_tile = tile.load %x, %zero_f32 starts(%n_start) steps(%c1) axes=[0] : !tile.tile<f32[@n]>
      %one_f32 = tile.constant value="1.0" : f32
      %0 = tile.map add(%x_tile, %one_f32) : !tile.tile<f32[@n]>
      tile.store %t, %0 starts(%n_start) steps(%c1) axes=[0]
    }
  }
  tile.stage label="reordered" {
    %c0_1 = tile.constant value="0" : i64
    %n2_tiles = tile.count %c0_1, %N axis=#tile.axis<@n2> : i64
    tile.grid %n2_tiles {
    ^bb0(%n2: i64):
      %n2_start, %n2_stop = tile.range %c0_1, %N, %n2 axis=#tile.axis<@n2> : i64, i64
      %c1_1 = tile.constant value="1" : i64
      %1 = tile.map add(%n2_start, %c1_1) : i64
      %zero_f32_1 = tile.constant value="0.0" : f32
      %t_tile = tile.load %t, %zero_f32_1 starts(%1) steps(%c1_1) axes=[0] : !tile.tile<f32[@n2]>
      tile.store %z, %t_tile starts(%n2_start) steps(%c1_1) axes=[0]
    }
  }
  %u = tile.temp label="u" : !tile.tensor<f32["N"]>
  tile.stage label="reordered" {
    %c0_2 = tile.constant value="0" : i64
    %n3_tiles = tile.count %c0_2, %N axis=#tile.axis<@n3> : i64
    tile.grid %n3_tiles {
    ^bb0(%n3: i64):
      %n3_start, %n3_stop = tile.range %c0_2, %N, %n3 axis=#tile.axis<@n3> : i64, i64
      %c1_2 = tile.constant value="1" : i64
      %zero_f32_2 = tile.constant value="0.0" : f32
      %x_tile_1 = tile.load %x, %zero_f32_2 starts(%n3_start) steps(%c1_2) axes=[0] : !tile.tile<f32[@n3]>
      %c2_f32 = tile.constant value="2.0" : f32
      %2 = tile.map mul(%x_tile_1, %c2_f32) : !tile.tile<f32[@n3]>
      tile.store %u, %2 starts(%n3_start) steps(%c1_2) axes=[0]
    }
  }
  tile.stage label="reordered" {
    %c0_3 = tile.constant value="0" : i64
    %n4_tiles = tile.count %c0_3, %N axis=#tile.axis<@n4> : i64
    tile.grid %n4_tiles {
    ^bb0(%n4: i64):
      %n4_start, %n4_stop = tile.range %c0_3, %N, %n4 axis=#tile.axis<@n4> : i64, i64
      %c1_3 = tile.constant value="1" : i64
      %zero_f32_3 = tile.constant value="0.0" : f32
      %t_tile_1 = tile.load %t, %zero_f32_3 starts(%n4_start) steps(%c1_3) axes=[0] : !tile.tile<f32[@n4]>
      %3 = tile.map sub(%n4_start, %c1_3) : i64
      %u_tile = tile.load %u, %zero_f32_3 starts(%3) steps(%c1_3) axes=[0] : !tile.tile<f32[@n4]>
      %u_own = tile.load %u, %zero_f32_3 starts(%n4_start) steps(%c1_3) axes=[0] : !tile.tile<f32[@n4]>
      %pair = tile.map add(%u_own, %u_tile) : !tile.tile<f32[@n4]>
      %4 = tile.map add(%t_tile_1, %pair) : !tile.tile<f32[@n4]>
      tile.store %y, %4 starts(%n4_start) steps(%c1_3) axes=[0]
    }
  }
  func.return
}

// -----

// The producer gives up its tiles of the axis that the consumer reduces, and the consumer's rows become ranges.
// CHECK-LABEL: func.func @into_rows(
// CHECK-NOT:   tile.temp
// CHECK:       tile.grid
// CHECK-NOT:   tile.grid
// CHECK:       tile.store %total, %[[SUM:[a-z0-9_]*]]
// CHECK-NOT:   tile.load
// CHECK:       tile.reduce %[[SUM]] kind="add" axis=1 : !tile.tile<f32[@{{.*}}, 1]>
func.func @into_rows(%x: !tile.tensor<f32["M", 512]>, %r: !tile.tensor<f32["M", 512]>, %total: !tile.tensor<f32["M", 512]>, %y: !tile.tensor<f32["M"]>, %M: i64) attributes {names = ["x", "r", "total", "y", "M"]} {
  tile.stage label="into_rows" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %M axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M, %m axis=#tile.axis<@m> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %c512 = tile.constant value="512" : i64
      %n_tiles = tile.count %c0_1, %c512 axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %c512, %n axis=#tile.axis<@n> : i64, i64
        %c1 = tile.constant value="1" : i64
        %zero_f32 = tile.constant value="0.0" : f32
        %x_tile = tile.load %x, %zero_f32 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[@m, @n]>
        %r_tile = tile.load %r, %zero_f32 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[@m, @n]>
        %0 = tile.map add(%x_tile, %r_tile) : !tile.tile<f32[@m, @n]>
        tile.store %total, %0 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  tile.stage label="into_rows" {
    tile.grid %M {
    ^bb0(%i: i64):
      %c1_1 = tile.constant value="1" : i64
      %c0_2 = tile.constant value="0" : i64
      %zero_f32_1 = tile.constant value="0.0" : f32
      %total_tile = tile.load %total, %zero_f32_1 starts(%i, %c0_2) steps(%c1_1, %c1_1) axes=[-1, 0] : !tile.tile<f32[512]>
      %1 = tile.reduce %total_tile kind="add" axis=0 : !tile.tile<f32[1]>
      %2 = tile.view %1 axes=[] : f32
      tile.store %y, %2 starts(%i) steps(%c1_1) axes=[-1]
    }
  }
  func.return
}

// -----

// Two GEMMs of one left operand share a main loop, and their product is its epilogue.
// CHECK-LABEL: func.func @siblings(
// CHECK-NOT:   tile.temp
// CHECK:       scf.for
// CHECK:       tile.dot
// CHECK-NOT:   scf.for
// CHECK:       tile.dot
// CHECK:       scf.yield
// CHECK-NOT:   tile.stage
// CHECK:       tile.store %y
func.func @siblings(%x: !tile.tensor<bf16["M", "K"]>, %w: !tile.tensor<bf16["K", "N"]>, %v: !tile.tensor<bf16["K", "N"]>, %y: !tile.tensor<bf16["M", "N"]>, %M: i64, %K: i64, %N: i64) attributes {names = ["x", "w", "v", "y", "M", "K", "N"]} {
  %c = tile.temp label="gate" : !tile.tensor<bf16["M", "N"]>
  tile.stage label="matmul" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %M axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M, %m axis=#tile.axis<@m> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %n_tiles = tile.count %c0_1, %N axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %N, %n axis=#tile.axis<@n> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %c0_2 = tile.constant value="0" : i64
        %k_tiles = tile.count %c0_2, %K axis=#tile.axis<@k> : i64
        %c1 = tile.constant value="1" : i64
        %acc_1 = scf.for %k = %c0_2 to %k_tiles step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k_start, %k_stop = tile.range %c0_2, %K, %k axis=#tile.axis<@k> : i64, i64
          %c1_1 = tile.constant value="1" : i64
          %zero_bf16 = tile.constant value="0.0" : bf16
          %x_tile = tile.load %x, %zero_bf16 starts(%m_start, %k_start) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[@m, @k]>
          %w_tile = tile.load %w, %zero_bf16 starts(%k_start, %n_start) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[@k, @n]>
          %0 = tile.dot %x_tile, %w_tile : !tile.tile<f32[@m, @n]>
          %acc_3 = tile.map add(%acc_2, %0) : !tile.tile<f32[@m, @n]>
          scf.yield %acc_3 : !tile.tile<f32[@m, @n]>
        }
        %1 = tile.map cast(%acc_1) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %1 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  %c_1 = tile.temp label="up" : !tile.tensor<bf16["M", "N"]>
  tile.stage label="matmul" {
    %c0_3 = tile.constant value="0" : i64
    %m2_tiles = tile.count %c0_3, %M axis=#tile.axis<@m2> : i64
    tile.grid %m2_tiles {
    ^bb0(%m2: i64):
      %m2_start, %m2_stop = tile.range %c0_3, %M, %m2 axis=#tile.axis<@m2> : i64, i64
      %c0_4 = tile.constant value="0" : i64
      %n2_tiles = tile.count %c0_4, %N axis=#tile.axis<@n2> : i64
      tile.grid %n2_tiles {
      ^bb0(%n2: i64):
        %n2_start, %n2_stop = tile.range %c0_4, %N, %n2 axis=#tile.axis<@n2> : i64, i64
        %acc_4 = tile.constant value="0.0" : !tile.tile<f32[@m2, @n2]>
        %c0_5 = tile.constant value="0" : i64
        %k2_tiles = tile.count %c0_5, %K axis=#tile.axis<@k2> : i64
        %c1_2 = tile.constant value="1" : i64
        %acc_5 = scf.for %k2 = %c0_5 to %k2_tiles step %c1_2 iter_args(%acc_6 = %acc_4) -> (!tile.tile<f32[@m2, @n2]>) : i64 {
          %k2_start, %k2_stop = tile.range %c0_5, %K, %k2 axis=#tile.axis<@k2> : i64, i64
          %c1_3 = tile.constant value="1" : i64
          %zero_bf16_1 = tile.constant value="0.0" : bf16
          %x_tile_1 = tile.load %x, %zero_bf16_1 starts(%m2_start, %k2_start) steps(%c1_3, %c1_3) axes=[0, 1] : !tile.tile<bf16[@m2, @k2]>
          %v_tile = tile.load %v, %zero_bf16_1 starts(%k2_start, %n2_start) steps(%c1_3, %c1_3) axes=[0, 1] : !tile.tile<bf16[@k2, @n2]>
          %2 = tile.dot %x_tile_1, %v_tile : !tile.tile<f32[@m2, @n2]>
          %acc_7 = tile.map add(%acc_6, %2) : !tile.tile<f32[@m2, @n2]>
          scf.yield %acc_7 : !tile.tile<f32[@m2, @n2]>
        }
        %3 = tile.map cast(%acc_5) : !tile.tile<bf16[@m2, @n2]>
        tile.store %c_1, %3 starts(%m2_start, %n2_start) steps(%c1_2, %c1_2) axes=[0, 1]
      }
    }
  }
  tile.stage label="siblings" {
    %c0_6 = tile.constant value="0" : i64
    %m3_tiles = tile.count %c0_6, %M axis=#tile.axis<@m3> : i64
    tile.grid %m3_tiles {
    ^bb0(%m3: i64):
      %m3_start, %m3_stop = tile.range %c0_6, %M, %m3 axis=#tile.axis<@m3> : i64, i64
      %c0_7 = tile.constant value="0" : i64
      %n3_tiles = tile.count %c0_7, %N axis=#tile.axis<@n3> : i64
      tile.grid %n3_tiles {
      ^bb0(%n3: i64):
        %n3_start, %n3_stop = tile.range %c0_7, %N, %n3 axis=#tile.axis<@n3> : i64, i64
        %c1_4 = tile.constant value="1" : i64
        %zero_bf16_2 = tile.constant value="0.0" : bf16
        %c_tile = tile.load %c, %zero_bf16_2 starts(%m3_start, %n3_start) steps(%c1_4, %c1_4) axes=[0, 1] : !tile.tile<bf16[@m3, @n3]>
        %c_tile_1 = tile.load %c_1, %zero_bf16_2 starts(%m3_start, %n3_start) steps(%c1_4, %c1_4) axes=[0, 1] : !tile.tile<bf16[@m3, @n3]>
        %4 = tile.map cast(%c_tile) : !tile.tile<f32[@m3, @n3]>
        %5 = tile.map cast(%c_tile_1) : !tile.tile<f32[@m3, @n3]>
        %6 = tile.map mul(%4, %5) : !tile.tile<f32[@m3, @n3]>
        %7 = tile.map cast(%6) : !tile.tile<bf16[@m3, @n3]>
        tile.store %y, %7 starts(%m3_start, %n3_start) steps(%c1_4, %c1_4) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// The weights are dequantised inside the GEMM's main loop.
// CHECK-LABEL: func.func @prologue(
// CHECK-NOT:   tile.temp
// CHECK:       scf.for
// CHECK:       tile.load %q
// CHECK:       %[[WEIGHTS:.*]] = tile.map cast({{.*}}) : !tile.tile<bf16[@k{{.*}}, @n{{.*}}]>
// CHECK:       tile.dot %{{.*}}, %[[WEIGHTS]]
func.func @prologue(%x: !tile.tensor<bf16["M", "K"]>, %q: !tile.tensor<i8["K", "N"]>, %scale: !tile.tensor<f32["N"]>, %y: !tile.tensor<bf16["M", "N"]>, %M: i64, %K: i64, %N: i64) attributes {names = ["x", "q", "scale", "y", "M", "K", "N"]} {
  %w = tile.temp label="w" : !tile.tensor<bf16["K", "N"]>
  tile.stage label="prologue" {
    %c0 = tile.constant value="0" : i64
    %k_tiles = tile.count %c0, %K axis=#tile.axis<@k> : i64
    tile.grid %k_tiles {
    ^bb0(%k: i64):
      %k_start, %k_stop = tile.range %c0, %K, %k axis=#tile.axis<@k> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %n_tiles = tile.count %c0_1, %N axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %N, %n axis=#tile.axis<@n> : i64, i64
        %c1 = tile.constant value="1" : i64
        %zero_i8 = tile.constant value="0" : i8
        %q_tile = tile.load %q, %zero_i8 starts(%k_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<i8[@k, @n]>
        %zero_f32 = tile.constant value="0.0" : f32
        %scale_tile = tile.load %scale, %zero_f32 starts(%n_start) steps(%c1) axes=[1] : !tile.tile<f32[1, @n]>
        %0 = tile.map cast(%q_tile) : !tile.tile<f32[@k, @n]>
        %1 = tile.map mul(%0, %scale_tile) : !tile.tile<f32[@k, @n]>
        %2 = tile.map cast(%1) : !tile.tile<bf16[@k, @n]>
        tile.store %w, %2 starts(%k_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  tile.stage label="matmul" {
    %c0_2 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0_2, %M axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0_2, %M, %m axis=#tile.axis<@m> : i64, i64
      %c0_3 = tile.constant value="0" : i64
      %n2_tiles = tile.count %c0_3, %N axis=#tile.axis<@n2> : i64
      tile.grid %n2_tiles {
      ^bb0(%n2: i64):
        %n2_start, %n2_stop = tile.range %c0_3, %N, %n2 axis=#tile.axis<@n2> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, @n2]>
        %c0_4 = tile.constant value="0" : i64
        %k2_tiles = tile.count %c0_4, %K axis=#tile.axis<@k2> : i64
        %c1_1 = tile.constant value="1" : i64
        %acc_1 = scf.for %k2 = %c0_4 to %k2_tiles step %c1_1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, @n2]>) : i64 {
          %k2_start, %k2_stop = tile.range %c0_4, %K, %k2 axis=#tile.axis<@k2> : i64, i64
          %c1_2 = tile.constant value="1" : i64
          %zero_bf16 = tile.constant value="0.0" : bf16
          %x_tile = tile.load %x, %zero_bf16 starts(%m_start, %k2_start) steps(%c1_2, %c1_2) axes=[0, 1] : !tile.tile<bf16[@m, @k2]>
          %w_tile = tile.load %w, %zero_bf16 starts(%k2_start, %n2_start) steps(%c1_2, %c1_2) axes=[0, 1] : !tile.tile<bf16[@k2, @n2]>
          %3 = tile.dot %x_tile, %w_tile : !tile.tile<f32[@m, @n2]>
          %acc_3 = tile.map add(%acc_2, %3) : !tile.tile<f32[@m, @n2]>
          scf.yield %acc_3 : !tile.tile<f32[@m, @n2]>
        }
        %4 = tile.map cast(%acc_1) : !tile.tile<bf16[@m, @n2]>
        tile.store %y, %4 starts(%m_start, %n2_start) steps(%c1_1, %c1_1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// A softmax over 1024 columns is too wide to be a GEMM's epilogue.
// CHECK-LABEL: func.func @wide_rows(
// CHECK:       tile.stage label="softmax" {{.*}}unfused = "from matmul: whole rows are needed
func.func @wide_rows(%x: !tile.tensor<bf16["M", "K"]>, %w: !tile.tensor<bf16["K", 1024]>, %y: !tile.tensor<bf16["M", 1024]>, %M: i64, %K: i64) attributes {names = ["x", "w", "y", "M", "K"]} {
  %c1024 = tile.constant value="1024" : i64
  %c = tile.temp label="c" : !tile.tensor<bf16["M", 1024]>
  tile.stage label="matmul" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %M axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M, %m axis=#tile.axis<@m> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %n_tiles = tile.count %c0_1, %c1024 axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %c1024, %n axis=#tile.axis<@n> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %c0_2 = tile.constant value="0" : i64
        %k_tiles = tile.count %c0_2, %K axis=#tile.axis<@k> : i64
        %c1 = tile.constant value="1" : i64
        %acc_1 = scf.for %k = %c0_2 to %k_tiles step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k_start, %k_stop = tile.range %c0_2, %K, %k axis=#tile.axis<@k> : i64, i64
          %c1_1 = tile.constant value="1" : i64
          %zero_bf16 = tile.constant value="0.0" : bf16
          %x_tile = tile.load %x, %zero_bf16 starts(%m_start, %k_start) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[@m, @k]>
          %w_tile = tile.load %w, %zero_bf16 starts(%k_start, %n_start) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[@k, @n]>
          %0 = tile.dot %x_tile, %w_tile : !tile.tile<f32[@m, @n]>
          %acc_3 = tile.map add(%acc_2, %0) : !tile.tile<f32[@m, @n]>
          scf.yield %acc_3 : !tile.tile<f32[@m, @n]>
        }
        %1 = tile.map cast(%acc_1) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %1 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  tile.stage label="softmax" {
    %c0_3 = tile.constant value="0" : i64
    %m2_tiles = tile.count %c0_3, %M axis=#tile.axis<@m2> : i64
    tile.grid %m2_tiles {
    ^bb0(%m2: i64):
      %m2_start, %m2_stop = tile.range %c0_3, %M, %m2 axis=#tile.axis<@m2> : i64, i64
      %c1_2 = tile.constant value="1" : i64
      %c0_4 = tile.constant value="0" : i64
      %zero_bf16_1 = tile.constant value="0.0" : bf16
      %c_tile = tile.load %c, %zero_bf16_1 starts(%m2_start, %c0_4) steps(%c1_2, %c1_2) axes=[0, 1] : !tile.tile<bf16[@m2, 1024]>
      %c_tile_1 = tile.load %c, %zero_bf16_1 starts(%m2_start, %c0_4) steps(%c1_2, %c1_2) axes=[0, 1] : !tile.tile<bf16[@m2, 1024]>
      %2 = tile.map cast(%c_tile_1) : !tile.tile<f32[@m2, 1024]>
      %3 = tile.reduce %2 kind="max" axis=1 : !tile.tile<f32[@m2, 1]>
      %4 = tile.map cast(%c_tile) : !tile.tile<f32[@m2, 1024]>
      %5 = tile.map sub(%4, %3) : !tile.tile<f32[@m2, 1024]>
      %e = tile.map exp(%5) : !tile.tile<f32[@m2, 1024]>
      %6 = tile.reduce %e kind="add" axis=1 : !tile.tile<f32[@m2, 1]>
      %7 = tile.map div(%e, %6) : !tile.tile<f32[@m2, 1024]>
      %8 = tile.map cast(%7) : !tile.tile<bf16[@m2, 1024]>
      tile.store %y, %8 starts(%m2_start, %c0_4) steps(%c1_2, %c1_2) axes=[0, 1]
    }
  }
  func.return
}

// -----

// One loop holds both products. The scores are not rounded, and the division waits for the end.
// CHECK-LABEL: func.func @attention(
// CHECK-NOT:   tile.temp
// CHECK:       scf.for
// CHECK:       tile.dot {{.*}} : !tile.tile<f32[@m{{.*}}, @keys_2]>
// CHECK-NOT:   bf16
// CHECK:       tile.reduce {{.*}} kind="max"
// CHECK:       tile.reduce {{.*}} kind="add"
// CHECK:       tile.dot {{.*}} : !tile.tile<f32[@m{{.*}}, 64]>
// CHECK:       scf.yield
// CHECK:       tile.map div
// CHECK:       tile.store %o
func.func @attention(%q: !tile.tensor<bf16["S", 64]>, %k: !tile.tensor<bf16[64, "S"]>, %v: !tile.tensor<bf16["S", 64]>, %o: !tile.tensor<bf16["S", 64]>, %S: i64) attributes {names = ["q", "k", "v", "o", "S"]} {
  %c64 = tile.constant value="64" : i64
  %c = tile.temp label="c" : !tile.tensor<bf16["S", "S"]>
  tile.stage label="matmul" {
    %c0 = tile.constant value="0" : i64
    %m_tiles = tile.count %c0, %S axis=#tile.axis<@m> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %S, %m axis=#tile.axis<@m> : i64, i64
      %c0_1 = tile.constant value="0" : i64
      %n_tiles = tile.count %c0_1, %S axis=#tile.axis<@n> : i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0_1, %S, %n axis=#tile.axis<@n> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %c0_2 = tile.constant value="0" : i64
        %k_tiles = tile.count %c0_2, %c64 axis=#tile.axis<@k> : i64
        %c1 = tile.constant value="1" : i64
        %acc_1 = scf.for %k_1 = %c0_2 to %k_tiles step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k_start, %k_stop = tile.range %c0_2, %c64, %k_1 axis=#tile.axis<@k> : i64, i64
          %c1_1 = tile.constant value="1" : i64
          %zero_bf16 = tile.constant value="0.0" : bf16
          %q_tile = tile.load %q, %zero_bf16 starts(%m_start, %k_start) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[@m, @k]>
          %k_tile = tile.load %k, %zero_bf16 starts(%k_start, %n_start) steps(%c1_1, %c1_1) axes=[0, 1] : !tile.tile<bf16[@k, @n]>
          %0 = tile.dot %q_tile, %k_tile : !tile.tile<f32[@m, @n]>
          %acc_3 = tile.map add(%acc_2, %0) : !tile.tile<f32[@m, @n]>
          scf.yield %acc_3 : !tile.tile<f32[@m, @n]>
        }
        %1 = tile.map cast(%acc_1) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %1 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  %y = tile.temp label="y" : !tile.tensor<bf16["S", "S"]>
  tile.stage label="softmax" {
    %c0_3 = tile.constant value="0" : i64
    %m2_tiles = tile.count %c0_3, %S axis=#tile.axis<@m2> : i64
    tile.grid %m2_tiles {
    ^bb0(%m2: i64):
      %m2_start, %m2_stop = tile.range %c0_3, %S, %m2 axis=#tile.axis<@m2> : i64, i64
      %c1_2 = tile.constant value="1" : i64
      %c0_4 = tile.constant value="0" : i64
      %zero_bf16_1 = tile.constant value="0.0" : bf16
      %c_tile = tile.load %c, %zero_bf16_1 starts(%m2_start, %c0_4) steps(%c1_2, %c1_2) axes=[0, 1] : !tile.tile<bf16[@m2, "S"]>
      %c_tile_1 = tile.load %c, %zero_bf16_1 starts(%m2_start, %c0_4) steps(%c1_2, %c1_2) axes=[0, 1] : !tile.tile<bf16[@m2, "S"]>
      %2 = tile.map cast(%c_tile_1) : !tile.tile<f32[@m2, "S"]>
      %3 = tile.reduce %2 kind="max" axis=1 : !tile.tile<f32[@m2, 1]>
      %4 = tile.map cast(%c_tile) : !tile.tile<f32[@m2, "S"]>
      %5 = tile.map sub(%4, %3) : !tile.tile<f32[@m2, "S"]>
      %e = tile.map exp(%5) : !tile.tile<f32[@m2, "S"]>
      %6 = tile.reduce %e kind="add" axis=1 : !tile.tile<f32[@m2, 1]>
      %7 = tile.map div(%e, %6) : !tile.tile<f32[@m2, "S"]>
      %8 = tile.map cast(%7) : !tile.tile<bf16[@m2, "S"]>
      tile.store %y, %8 starts(%m2_start, %c0_4) steps(%c1_2, %c1_2) axes=[0, 1]
    }
  }
  tile.stage label="matmul" {
    %c0_5 = tile.constant value="0" : i64
    %m3_tiles = tile.count %c0_5, %S axis=#tile.axis<@m3> : i64
    tile.grid %m3_tiles {
    ^bb0(%m3: i64):
      %m3_start, %m3_stop = tile.range %c0_5, %S, %m3 axis=#tile.axis<@m3> : i64, i64
      %c0_6 = tile.constant value="0" : i64
      %n2_tiles = tile.count %c0_6, %c64 axis=#tile.axis<@n2> : i64
      tile.grid %n2_tiles {
      ^bb0(%n2: i64):
        %n2_start, %n2_stop = tile.range %c0_6, %c64, %n2 axis=#tile.axis<@n2> : i64, i64
        %acc_4 = tile.constant value="0.0" : !tile.tile<f32[@m3, @n2]>
        %c0_7 = tile.constant value="0" : i64
        %k2_tiles = tile.count %c0_7, %S axis=#tile.axis<@k2> : i64
        %c1_3 = tile.constant value="1" : i64
        %acc_5 = scf.for %k2 = %c0_7 to %k2_tiles step %c1_3 iter_args(%acc_6 = %acc_4) -> (!tile.tile<f32[@m3, @n2]>) : i64 {
          %k2_start, %k2_stop = tile.range %c0_7, %S, %k2 axis=#tile.axis<@k2> : i64, i64
          %c1_4 = tile.constant value="1" : i64
          %zero_bf16_2 = tile.constant value="0.0" : bf16
          %y_tile = tile.load %y, %zero_bf16_2 starts(%m3_start, %k2_start) steps(%c1_4, %c1_4) axes=[0, 1] : !tile.tile<bf16[@m3, @k2]>
          %v_tile = tile.load %v, %zero_bf16_2 starts(%k2_start, %n2_start) steps(%c1_4, %c1_4) axes=[0, 1] : !tile.tile<bf16[@k2, @n2]>
          %9 = tile.dot %y_tile, %v_tile : !tile.tile<f32[@m3, @n2]>
          %acc_7 = tile.map add(%acc_6, %9) : !tile.tile<f32[@m3, @n2]>
          scf.yield %acc_7 : !tile.tile<f32[@m3, @n2]>
        }
        %10 = tile.map cast(%acc_5) : !tile.tile<bf16[@m3, @n2]>
        tile.store %o, %10 starts(%m3_start, %n2_start) steps(%c1_3, %c1_3) axes=[0, 1]
      }
    }
  }
  func.return
}
