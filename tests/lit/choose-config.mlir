// RUN: tilec opt %s -p choose-config | filecheck %s

// A large GEMM takes the largest tile, in grouped order, on wgmma.
// CHECK-LABEL: func.func @large(
// CHECK:       warps=8 resident=1 sizes=#tile.extents<@m = 128, @n = 256, @k = 64>
// CHECK:       tile.grid {{.*}} group=16
// CHECK:       unit="wgmma"
func.func @large(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  tile.stage label="large" {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    %n_tiles = tile.count %c0, %N_1 axis=#tile.axis<@n> : i64
    %k_tiles = tile.count %c0, %K_1 axis=#tile.axis<@k> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0, %N_1, %n axis=#tile.axis<@n> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %acc_1 = scf.for %k = %c0 to %k_tiles step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k_start, %k_stop = tile.range %c0, %K_1, %k axis=#tile.axis<@k> : i64, i64
          %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@m, @k]>
          %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@k, @n]>
          %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) : !tile.tile<f32[@m, @n]>
          scf.yield %acc_3 : !tile.tile<f32[@m, @n]>
        }
        %0 = tile.map cast(%acc_1) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %0 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// A GEMM of 200 by 200 takes a small tile and one warpgroup.
// CHECK-LABEL: func.func @small(
// CHECK:       warps=4 {{.*}}@m = 64,
func.func @small(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %M_1 = tile.assume %M low=129 high=256 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=129 high=256 divisor=8 : i64
  tile.stage label="small" {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    %n_tiles = tile.count %c0, %N_1 axis=#tile.axis<@n> : i64
    %k_tiles = tile.count %c0, %K_1 axis=#tile.axis<@k> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0, %N_1, %n axis=#tile.axis<@n> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %acc_1 = scf.for %k = %c0 to %k_tiles step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k_start, %k_stop = tile.range %c0, %K_1, %k axis=#tile.axis<@k> : i64, i64
          %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@m, @k]>
          %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@k, @n]>
          %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) : !tile.tile<f32[@m, @n]>
          scf.yield %acc_3 : !tile.tile<f32[@m, @n]>
        }
        %0 = tile.map cast(%acc_1) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %0 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}

// -----

// Later rows have more keys, so each is paired with an early one.
// CHECK-LABEL: func.func @causal(
// CHECK:       sizes=#tile.extents<@m = 128, @n = 128>
// CHECK:       tile.grid {{.*}} mirrored
func.func @causal(%q: !tile.tensor<bf16["B", "H", "S", 128] unit 3 align 16 mappable>, %k: !tile.tensor<bf16["B", "G", "S", 128] unit 3 align 16 mappable>, %v: !tile.tensor<bf16["B", "G", "S", 128] unit 3 align 16 mappable>, %o: !tile.tensor<bf16["B", "H", "S", 128] unit 3 align 16 mappable>, %B: i64, %H: i64, %S: i64, %G: i64) attributes {names = ["q", "k", "v", "o", "B", "H", "S", "G"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %scale = tile.constant value="0.0883883461356163" : f32
  %neg_inf = tile.constant value="-inf" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %B_1 = tile.assume %B low=1 high=268435456 divisor=1 : i64
  %H_1 = tile.assume %H low=1 high=268435456 divisor=1 : i64
  %S_1 = tile.assume %S low=1 high=268435456 divisor=1 : i64
  %G_1 = tile.assume %G low=1 high=268435456 divisor=1 : i64
  %0 = tile.map floordiv(%H_1, %G_1) : i64
  tile.stage label="causal" {
    %m_tiles = tile.count %c0, %S_1 axis=#tile.axis<@m> : i64
    tile.grid %B_1 {
    ^bb0(%b: i64):
      tile.grid %H_1 {
      ^bb0(%h: i64):
        %g = tile.map floordiv(%h, %0) : i64
        tile.grid %m_tiles {
        ^bb0(%m: i64):
          %m_start, %m_stop = tile.range %c0, %S_1, %m axis=#tile.axis<@m> : i64, i64
          %top = tile.constant value="-3.4028234663852886e+38" : !tile.tile<f32[@m]>
          %total = tile.constant value="0.0" : !tile.tile<f32[@m]>
          %acc = tile.constant value="0.0" : !tile.tile<f32[@m, 128]>
          %n_tiles = tile.count %c0, %m_stop axis=#tile.axis<@n> : i64
          %q_tile = tile.load %q, %zero_bf16 starts(%b, %h, %m_start, %c0) steps(%c1, %c1, %c1, %c1) axes=[-1, -1, 0, 1] : !tile.tile<bf16[@m, 128]>
          %total_1, %acc_1, %top_1 = scf.for %n = %c0 to %n_tiles step %c1 iter_args(%total_2 = %total, %acc_2 = %acc, %top_2 = %top) -> (!tile.tile<f32[@m]>, !tile.tile<f32[@m, 128]>, !tile.tile<f32[@m]>) : i64 {
            %n_start, %n_stop = tile.range %c0, %m_stop, %n axis=#tile.axis<@n> : i64, i64
            %k_tile = tile.load %k, %zero_bf16 starts(%b, %g, %n_start, %c0) steps(%c1, %c1, %c1, %c1) axes=[-1, -1, 0, 1] : !tile.tile<bf16[@n, 128]>
            %1 = tile.view %k_tile axes=[1, 0] : !tile.tile<bf16[128, @n]>
            %2 = tile.dot %q_tile, %1 : !tile.tile<f32[@m, @n]>
            %3 = tile.iota axis=0 : !tile.tile<i64[@m]>
            %4 = tile.map add(%m_start, %3) : !tile.tile<i64[@m]>
            %5 = tile.view %4 axes=[0, -1] : !tile.tile<i64[@m, 1]>
            %6 = tile.iota axis=0 : !tile.tile<i64[@n]>
            %7 = tile.map add(%n_start, %6) : !tile.tile<i64[@n]>
            %8 = tile.view %7 axes=[-1, 0] : !tile.tile<i64[1, @n]>
            %9 = tile.map ge(%5, %8) : !tile.tile<bool[@m, @n]>
            %10 = tile.map select(%9, %2, %neg_inf) : !tile.tile<f32[@m, @n]>
            %11 = tile.reduce %10 kind="max" axis=1 : !tile.tile<f32[@m, 1]>
            %12 = tile.map mul(%11, %scale) : !tile.tile<f32[@m, 1]>
            %s = tile.map mul(%10, %scale) : !tile.tile<f32[@m, @n]>
            %13 = tile.view %12 axes=[0] : !tile.tile<f32[@m]>
            %new_top = tile.map max(%top_2, %13) : !tile.tile<f32[@m]>
            %14 = tile.view %new_top axes=[0, -1] : !tile.tile<f32[@m, 1]>
            %15 = tile.map sub(%s, %14) : !tile.tile<f32[@m, @n]>
            %16 = tile.map mul(%15, %log2e) : !tile.tile<f32[@m, @n]>
            %p = tile.map exp2(%16) : !tile.tile<f32[@m, @n]>
            %17 = tile.map sub(%top_2, %new_top) : !tile.tile<f32[@m]>
            %18 = tile.map mul(%17, %log2e) : !tile.tile<f32[@m]>
            %keep = tile.map exp2(%18) : !tile.tile<f32[@m]>
            %19 = tile.map mul(%total_2, %keep) : !tile.tile<f32[@m]>
            %20 = tile.reduce %p kind="add" axis=1 : !tile.tile<f32[@m, 1]>
            %21 = tile.view %20 axes=[0] : !tile.tile<f32[@m]>
            %total_3 = tile.map add(%19, %21) : !tile.tile<f32[@m]>
            %22 = tile.view %keep axes=[0, -1] : !tile.tile<f32[@m, 1]>
            %23 = tile.map mul(%acc_2, %22) : !tile.tile<f32[@m, 128]>
            %24 = tile.map cast(%p) : !tile.tile<bf16[@m, @n]>
            %v_tile = tile.load %v, %zero_bf16 starts(%b, %g, %n_start, %c0) steps(%c1, %c1, %c1, %c1) axes=[-1, -1, 0, 1] : !tile.tile<bf16[@n, 128]>
            %acc_3 = tile.dot %24, %v_tile addend(%23) : !tile.tile<f32[@m, 128]>
            scf.yield %total_3, %acc_3, %new_top : !tile.tile<f32[@m]>, !tile.tile<f32[@m, 128]>, !tile.tile<f32[@m]>
          }
          %25 = tile.view %total_1 axes=[0, -1] : !tile.tile<f32[@m, 1]>
          %26 = tile.map div(%acc_1, %25) : !tile.tile<f32[@m, 128]>
          %27 = tile.map cast(%26) : !tile.tile<bf16[@m, 128]>
          tile.store %o, %27 starts(%b, %h, %m_start, %c0) steps(%c1, %c1, %c1, %c1) axes=[-1, -1, 0, 1]
        }
      }
    }
  }
  func.return
}

// -----

// 512 columns of sums fit only on two warpgroups side by side, and the other product's 512 stay whole too.
// CHECK-LABEL: func.func @latent_decode(
// CHECK:       tile.stage {{.*}}warps=8 across=2 {{.*}}@h = 64
// CHECK-NOT:   @chunk
func.func @latent_decode(%q: !tile.tensor<bf16["B", "H", 512] unit 2 align 16 mappable>, %q_rope: !tile.tensor<bf16["B", "H", 64] unit 2 align 16 mappable>, %cache: !tile.tensor<bf16["B", "S", 512] unit 2 align 16 mappable>, %k_rope: !tile.tensor<bf16["B", "S", 64] unit 2 align 16 mappable>, %o: !tile.tensor<bf16["B", "H", 512] unit 2 align 16 mappable>, %B: i64, %H: i64, %S: i64) attributes {names = ["q", "q_rope", "cache", "k_rope", "o", "B", "H", "S"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %0 = tile.constant value="0.0416666679084301" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %B_1 = tile.assume %B low=1 high=268435456 divisor=1 : i64
  %H_1 = tile.assume %H low=1 high=268435456 divisor=1 : i64
  %S_1 = tile.assume %S low=1 high=268435456 divisor=1 : i64
  tile.stage label="latent_decode" {
    %h_tiles = tile.count %c0, %H_1 axis=#tile.axis<@h> : i64
    %n_tiles = tile.count %c0, %S_1 axis=#tile.axis<@n> : i64
    tile.grid %B_1 {
    ^bb0(%b: i64):
      tile.grid %h_tiles {
      ^bb0(%h: i64):
        %h_start, %h_stop = tile.range %c0, %H_1, %h axis=#tile.axis<@h> : i64, i64
        %top = tile.constant value="-inf" : !tile.tile<f32[@h]>
        %total = tile.constant value="0.0" : !tile.tile<f32[@h]>
        %acc = tile.constant value="0.0" : !tile.tile<f32[@h, 512]>
        %q_tile = tile.load %q, %zero_bf16 starts(%b, %h_start, %c0) steps(%c1, %c1, %c1) axes=[-1, 0, 1] : !tile.tile<bf16[@h, 512]>
        %q_rope_tile = tile.load %q_rope, %zero_bf16 starts(%b, %h_start, %c0) steps(%c1, %c1, %c1) axes=[-1, 0, 1] : !tile.tile<bf16[@h, 64]>
        %total_1, %acc_1, %top_1 = scf.for %n = %c0 to %n_tiles step %c1 iter_args(%total_2 = %total, %acc_2 = %acc, %top_2 = %top) -> (!tile.tile<f32[@h]>, !tile.tile<f32[@h, 512]>, !tile.tile<f32[@h]>) : i64 {
          %n_start, %n_stop = tile.range %c0, %S_1, %n axis=#tile.axis<@n> : i64, i64
          %latent = tile.load %cache, %zero_bf16 starts(%b, %n_start, %c0) steps(%c1, %c1, %c1) axes=[-1, 0, 1] : !tile.tile<bf16[@n, 512]>
          %1 = tile.view %latent axes=[1, 0] : !tile.tile<bf16[512, @n]>
          %2 = tile.dot %q_tile, %1 : !tile.tile<f32[@h, @n]>
          %k_rope_tile = tile.load %k_rope, %zero_bf16 starts(%b, %n_start, %c0) steps(%c1, %c1, %c1) axes=[-1, 0, 1] : !tile.tile<bf16[@n, 64]>
          %3 = tile.view %k_rope_tile axes=[1, 0] : !tile.tile<bf16[64, @n]>
          %4 = tile.dot %q_rope_tile, %3 addend(%2) : !tile.tile<f32[@h, @n]>
          %5 = tile.reduce %4 kind="max" axis=1 : !tile.tile<f32[@h, 1]>
          %6 = tile.map mul(%5, %0) : !tile.tile<f32[@h, 1]>
          %s = tile.map mul(%4, %0) : !tile.tile<f32[@h, @n]>
          %7 = tile.view %6 axes=[0] : !tile.tile<f32[@h]>
          %new_top = tile.map max(%top_2, %7) : !tile.tile<f32[@h]>
          %8 = tile.view %new_top axes=[0, -1] : !tile.tile<f32[@h, 1]>
          %9 = tile.map sub(%s, %8) : !tile.tile<f32[@h, @n]>
          %10 = tile.map mul(%9, %log2e) : !tile.tile<f32[@h, @n]>
          %p = tile.map exp2(%10) : !tile.tile<f32[@h, @n]>
          %11 = tile.map sub(%top_2, %new_top) : !tile.tile<f32[@h]>
          %12 = tile.map mul(%11, %log2e) : !tile.tile<f32[@h]>
          %keep = tile.map exp2(%12) : !tile.tile<f32[@h]>
          %13 = tile.map mul(%total_2, %keep) : !tile.tile<f32[@h]>
          %14 = tile.reduce %p kind="add" axis=1 : !tile.tile<f32[@h, 1]>
          %15 = tile.view %14 axes=[0] : !tile.tile<f32[@h]>
          %total_3 = tile.map add(%13, %15) : !tile.tile<f32[@h]>
          %16 = tile.view %keep axes=[0, -1] : !tile.tile<f32[@h, 1]>
          %17 = tile.map mul(%acc_2, %16) : !tile.tile<f32[@h, 512]>
          %18 = tile.map cast(%p) : !tile.tile<bf16[@h, @n]>
          %acc_3 = tile.dot %18, %latent addend(%17) : !tile.tile<f32[@h, 512]>
          scf.yield %total_3, %acc_3, %new_top : !tile.tile<f32[@h]>, !tile.tile<f32[@h, 512]>, !tile.tile<f32[@h]>
        }
        %19 = tile.view %total_1 axes=[0, -1] : !tile.tile<f32[@h, 1]>
        %20 = tile.map div(%acc_1, %19) : !tile.tile<f32[@h, 512]>
        %21 = tile.map cast(%20) : !tile.tile<bf16[@h, 512]>
        tile.store %o, %21 starts(%b, %h_start, %c0) steps(%c1, %c1, %c1) axes=[-1, 0, 1]
      }
    }
  }
  func.return
}

// -----

// f32 keeps its accuracy, so it does not take the tensor cores.
// CHECK-LABEL: func.func @exact(
// CHECK:       padded=#tile.extents<@m:100 = 128, 24 = 32>
// CHECK:       unit="fma"
func.func @exact(%a: !tile.tensor<f32["M", 24] unit 1 align 16 mappable>, %b: !tile.tensor<f32[24, 24] unit 1 align 16 mappable>, %c: !tile.tensor<f32["M", 24] unit 1 align 16 mappable>, %M: i64) attributes {names = ["a", "b", "c", "M"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  tile.stage label="exact" {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m:100> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m:100> : i64, i64
      %a_tile = tile.load %a, %zero_f32 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[@m:100, 24]>
      %b_tile = tile.load %b, %zero_f32 starts(%c0, %c0) steps(%c1, %c1) axes=[0, 1] : !tile.tile<f32[24, 24]>
      %0 = tile.dot %a_tile, %b_tile : !tile.tile<f32[@m:100, 24]>
      tile.store %c, %0 starts(%m_start, %c0) steps(%c1, %c1) axes=[0, 1]
    }
  }
  func.return
}

// -----

// Swapping the operands transposes every tile, and 24 rows then need no padding.
// CHECK-LABEL: func.func @swapped(
// CHECK:       padded=#tile.extents<@m = 24, @n = 192, @k = 64>
// CHECK:       %[[A:.*]] = tile.load %a, {{.*}} axes=[1, 0] : !tile.tile<bf16[@k, @m]>
// CHECK-NEXT:  %[[B:.*]] = tile.load %b, {{.*}} axes=[1, 0] : !tile.tile<bf16[@n, @k]>
// CHECK-NEXT:  tile.dot %[[B]], %[[A]] {{.*}}swapped{{.*}} : !tile.tile<f32[@n, @m]>
// CHECK:       tile.store %c, {{.*}} axes=[1, 0]
func.func @swapped(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_90a", search = #tile.search<tuned = [[0, [["@m", 24], ["@n", 192], ["@k", 64], ["warps", 4], ["swapped", 1]]]]>} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  tile.stage label="swapped" {
    %m_tiles = tile.count %c0, %M_1 axis=#tile.axis<@m> : i64
    %n_tiles = tile.count %c0, %N_1 axis=#tile.axis<@n> : i64
    %k_tiles = tile.count %c0, %K_1 axis=#tile.axis<@k> : i64
    tile.grid %m_tiles {
    ^bb0(%m: i64):
      %m_start, %m_stop = tile.range %c0, %M_1, %m axis=#tile.axis<@m> : i64, i64
      tile.grid %n_tiles {
      ^bb0(%n: i64):
        %n_start, %n_stop = tile.range %c0, %N_1, %n axis=#tile.axis<@n> : i64, i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[@m, @n]>
        %acc_1 = scf.for %k = %c0 to %k_tiles step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[@m, @n]>) : i64 {
          %k_start, %k_stop = tile.range %c0, %K_1, %k axis=#tile.axis<@k> : i64, i64
          %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@m, @k]>
          %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %n_start) steps(%c1, %c1) axes=[0, 1] : !tile.tile<bf16[@k, @n]>
          %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) : !tile.tile<f32[@m, @n]>
          scf.yield %acc_3 : !tile.tile<f32[@m, @n]>
        }
        %0 = tile.map cast(%acc_1) : !tile.tile<bf16[@m, @n]>
        tile.store %c, %0 starts(%m_start, %n_start) steps(%c1, %c1) axes=[0, 1]
      }
    }
  }
  func.return
}
