// RUN: tilec opt %s -p assign-layouts | filecheck %s

// A row is loaded in 16-byte vectors, and softmax needs no other layout.
// CHECK-LABEL: func.func @softmax(
// CHECK:       tile.load {{.*}} vector=8 : !tile.tile<bf16[1, 4096], "-, r8 t128:1 r4">
// CHECK-NOT:   sm.convert
func.func @softmax(%x: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %log2e = tile.constant value="1.4426950408889634" : f32
  %c4096 = tile.constant value="4096" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %N_1 = tile.assume %N low=4096 high=4096 divisor=16 : i64
  tile.stage blocks(%M_1) label="softmax" warps=4 {
    %block = sm.query what="block" : i64
    %m = tile.map min(%block, %M_1) : i64
    %m_start = tile.assume %m low=0 high=268435456 divisor=1 : i64
    %x_tile = tile.load %x, %zero_bf16 starts(%m_start, %c0) steps(%c1, %c1) lengths(%c1, %c4096) axes=[0, 1] : !tile.tile<bf16[1, 4096]>
    %0 = tile.map cast(%x_tile) : !tile.tile<f32[1, 4096]>
    %1 = tile.reduce %0 kind="max" axis=1 : !tile.tile<f32[1, 1]>
    %2 = tile.map sub(%0, %1) : !tile.tile<f32[1, 4096]>
    %3 = tile.map mul(%2, %log2e) : !tile.tile<f32[1, 4096]>
    %e = tile.map exp2(%3) : !tile.tile<f32[1, 4096]>
    %4 = tile.reduce %e kind="add" axis=1 : !tile.tile<f32[1, 1]>
    %5 = tile.map div(%e, %4) : !tile.tile<f32[1, 4096]>
    %6 = tile.map cast(%5) : !tile.tile<bf16[1, 4096]>
    tile.store %y, %6 starts(%m_start, %c0) steps(%c1, %c1) lengths(%c1, %c4096) axes=[0, 1]
  }
  func.return
}

// -----

// One GEMM's result is the next one's left operand as it lies, and the mask is made in that layout.
// CHECK-LABEL: func.func @attention(
// CHECK:       sm.mma {{.*}}"t8:4 r2 t8:32, r2 t4:1 r16">
// CHECK-NOT:   sm.convert
func.func @attention(%q: !tile.tensor<bf16["B", "H", "S", 128] unit 3 align 16 mappable>, %k: !tile.tensor<bf16["B", "G", "S", 128] unit 3 align 16 mappable>, %v: !tile.tensor<bf16["B", "G", "S", 128] unit 3 align 16 mappable>, %o: !tile.tensor<bf16["B", "H", "S", 128] unit 3 align 16 mappable>, %B: i64, %H: i64, %S: i64, %G: i64) attributes {names = ["q", "k", "v", "o", "B", "H", "S", "G"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %scale = tile.constant value="0.0883883461356163" : f32
  %neg_inf = tile.constant value="-inf" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %c128 = tile.constant value="128" : i64
  %c2 = tile.constant value="2" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %zero_i32 = tile.constant value="0" : i32
  %B_1 = tile.assume %B low=1 high=268435456 divisor=1 : i64
  %H_1 = tile.assume %H low=1 high=268435456 divisor=1 : i64
  %S_1 = tile.assume %S low=1 high=268435456 divisor=1 : i64
  %G_1 = tile.assume %G low=1 high=268435456 divisor=1 : i64
  %0 = tile.map floordiv(%H_1, %G_1) : i64
  %1 = tile.map cdiv(%S_1, %c128) : i64
  %sms = sm.query what="multiprocessors" : i64
  %2 = tile.map cdiv(%1, %c2) : i64
  %3 = tile.map mul(%B_1, %H_1) : i64
  %4 = tile.map mul(%3, %2) : i64
  %5 = tile.map min(%4, %sms) : i64
  %6 = tile.map min(%4, %most_blocks) : i64
  %7 = tile.map sub(%1, %c1) : i64
  tile.stage blocks(%5) label="attention" warps=8 resident=1 {
    %q_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 128] swizzle 128>
    %k_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 128] swizzle 128>
    %v_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 128] swizzle 128>
    %staging = sm.staging : !sm.shared<u8[8, 2, 16, 128] swizzle 128>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %8 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %9 = %8 to %6 step %blocks : i64 {
      %10 = tile.map urem(%9, %2) : i64
      %11 = tile.map udiv(%9, %2) : i64
      %h = tile.map urem(%11, %H_1) : i64
      %12 = tile.map udiv(%11, %H_1) : i64
      %b = tile.map min(%12, %B_1) : i64
      %g = tile.map floordiv(%h, %0) : i64
      %13 = tile.map sub(%7, %10) : i64
      %14 = tile.map max(%13, %c0) : i64
      %15 = tile.map eq(%14, %10) : i1
      %16 = tile.map select(%15, %c1, %c2) : i64
      %17 = tile.map cast(%b) : i32
      %18 = tile.map cast(%h) : i32
      %19 = tile.map cast(%g) : i32
      scf.for %20 = %c0 to %16 step %c1 : i64 {
        %21 = tile.map eq(%20, %c0) : i1
        %m = tile.map select(%21, %14, %10) : i64
        %22 = tile.map mul(%m, %c128) : i64
        %m_start = tile.assume %22 low=0 high=268435456 divisor=1 : i64
        %23 = tile.map add(%m_start, %c128) : i64
        %m_stop = tile.map min(%23, %S_1) : i64
        %top = tile.constant value="-3.4028234663852886e+38" : !tile.tile<f32[128]>
        %total = tile.constant value="0.0" : !tile.tile<f32[128]>
        %acc = tile.constant value="0.0" : !tile.tile<f32[128, 128]>
        %24 = tile.map cdiv(%m_stop, %c128) : i64
        %25 = tile.map cast(%m_start) : i32
        sm.fetch %q_1, %q starts(%17, %18, %25, %zero_i32) axes=[2, 3]
        %q_slot = sm.take %q_1 : !sm.shared<bf16[128, 128] swizzle 128>
        %total_1, %acc_1, %top_1 = scf.for %n = %c0 to %24 step %c1 iter_args(%total_2 = %total, %acc_2 = %acc, %top_2 = %top) -> (!tile.tile<f32[128]>, !tile.tile<f32[128, 128]>, !tile.tile<f32[128]>) : i64 {
          %26 = tile.map mul(%n, %c128) : i64
          %n_start = tile.assume %26 low=0 high=268435456 divisor=1 : i64
          %27 = tile.map add(%n_start, %c128) : i64
          %n_stop = tile.map min(%27, %m_stop) : i64
          %28 = tile.map sub(%n_stop, %n_start) : i64
          %n_length = tile.assume %28 low=1 high=128 divisor=1 : i64
          %29 = tile.map cast(%n_start) : i32
          sm.fetch %k_1, %k starts(%17, %19, %29, %zero_i32) axes=[2, 3]
          %k_slot = sm.take %k_1 : !sm.shared<bf16[128, 128] swizzle 128>
          %30 = sm.mma %q_slot, %k_slot contracted=[1, 1] : !tile.tile<f32[128, 128]>
          %31 = sm.await values(%30) pending=0 : !tile.tile<f32[128, 128]>
          sm.release %k_1
          %32 = tile.iota axis=0 : !tile.tile<i64[128]>
          %33 = tile.map add(%m_start, %32) : !tile.tile<i64[128]>
          %34 = tile.view %33 axes=[0, -1] : !tile.tile<i64[128, 1]>
          %35 = tile.map add(%n_start, %32) : !tile.tile<i64[128]>
          %36 = tile.view %35 axes=[-1, 0] : !tile.tile<i64[1, 128]>
          %37 = tile.map ge(%34, %36) : !tile.tile<bool[128, 128]>
          %38 = tile.iota axis=1 : !tile.tile<i64[1, 128]>
          %39 = tile.map lt(%38, %n_length) : !tile.tile<bool[1, 128]>
          %40 = tile.map and(%39, %37) : !tile.tile<bool[128, 128]>
          %41 = tile.map select(%40, %31, %neg_inf) : !tile.tile<f32[128, 128]>
          %42 = tile.reduce %41 kind="max" axis=1 : !tile.tile<f32[128, 1]>
          %43 = tile.map mul(%42, %scale) : !tile.tile<f32[128, 1]>
          %s = tile.map mul(%41, %scale) : !tile.tile<f32[128, 128]>
          %44 = tile.view %43 axes=[0] : !tile.tile<f32[128]>
          %new_top = tile.map max(%top_2, %44) : !tile.tile<f32[128]>
          %45 = tile.view %new_top axes=[0, -1] : !tile.tile<f32[128, 1]>
          %46 = tile.map sub(%s, %45) : !tile.tile<f32[128, 128]>
          %47 = tile.map mul(%46, %log2e) : !tile.tile<f32[128, 128]>
          %p = tile.map exp2(%47) : !tile.tile<f32[128, 128]>
          %48 = tile.map sub(%top_2, %new_top) : !tile.tile<f32[128]>
          %49 = tile.map mul(%48, %log2e) : !tile.tile<f32[128]>
          %keep = tile.map exp2(%49) : !tile.tile<f32[128]>
          %50 = tile.map mul(%total_2, %keep) : !tile.tile<f32[128]>
          %51 = tile.reduce %p kind="add" axis=1 : !tile.tile<f32[128, 1]>
          %52 = tile.view %51 axes=[0] : !tile.tile<f32[128]>
          %total_3 = tile.map add(%50, %52) : !tile.tile<f32[128]>
          %53 = tile.view %keep axes=[0, -1] : !tile.tile<f32[128, 1]>
          %54 = tile.map mul(%acc_2, %53) : !tile.tile<f32[128, 128]>
          %55 = tile.map cast(%p) : !tile.tile<bf16[128, 128]>
          sm.fetch %v_1, %v starts(%17, %19, %29, %zero_i32) axes=[2, 3]
          %v_slot = sm.take %v_1 : !sm.shared<bf16[128, 128] swizzle 128>
          %56 = sm.mma %55, %v_slot addend(%54) contracted=[1, 0] : !tile.tile<f32[128, 128]>
          %acc_3 = sm.await values(%56) pending=0 : !tile.tile<f32[128, 128]>
          sm.release %v_1
          scf.yield %total_3, %acc_3, %new_top : !tile.tile<f32[128]>, !tile.tile<f32[128, 128]>, !tile.tile<f32[128]>
        }
        sm.release %q_1
        %57 = tile.view %total_1 axes=[0, -1] : !tile.tile<f32[128, 1]>
        %58 = tile.map div(%acc_1, %57) : !tile.tile<f32[128, 128]>
        %59 = tile.map cast(%58) : !tile.tile<bf16[128, 128]>
        sm.store_async %59, %staging, %o starts(%17, %18, %25, %zero_i32) axes=[2, 3]
      } {grid}
    } {grid}
    sm.drain_stores %staging
  }
  func.return
}

// -----

// Each side of a transpose coalesces its own accesses.
// CHECK-LABEL: func.func @turn(
// CHECK:       tile.load {{.*}} vector=4
// CHECK:       sm.convert
// CHECK:       tile.store {{.*}} vector=4
func.func @turn(%x: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %y: !tile.tensor<f32["N", "M"] unit 1 align 16 mappable>, %M: i64, %N: i64) attributes {names = ["x", "y", "M", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c64 = tile.constant value="64" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c64) : i64
  %1 = tile.map cdiv(%N_1, %c64) : i64
  %2 = tile.map mul(%0, %1) : i64
  %3 = tile.map min(%2, %most_blocks) : i64
  tile.stage blocks(%3) label="turn" warps=4 {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %4 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %5 = %4 to %2 step %blocks : i64 {
      %n = tile.map urem(%5, %1) : i64
      %6 = tile.map udiv(%5, %1) : i64
      %m = tile.map min(%6, %0) : i64
      %7 = tile.map mul(%m, %c64) : i64
      %m_start = tile.assume %7 low=0 high=268435456 divisor=1 : i64
      %8 = tile.map add(%m_start, %c64) : i64
      %m_stop = tile.map min(%8, %M_1) : i64
      %9 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %9 low=1 high=64 divisor=1 : i64
      %10 = tile.map mul(%n, %c64) : i64
      %n_start = tile.assume %10 low=0 high=268435456 divisor=1 : i64
      %11 = tile.map add(%n_start, %c64) : i64
      %n_stop = tile.map min(%11, %N_1) : i64
      %12 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %12 low=1 high=64 divisor=1 : i64
      %x_tile = tile.load %x, %zero_f32 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] : !tile.tile<f32[64, 64]>
      %13 = tile.view %x_tile axes=[1, 0] : !tile.tile<f32[64, 64]>
      tile.store %y, %13 starts(%n_start, %m_start) steps(%c1, %c1) lengths(%n_length, %m_length) axes=[0, 1]
    } {grid}
  }
  func.return
}

// -----

// With interleaved operands each thread loads eight neighbours of the left one, and nothing is exchanged.
// CHECK-LABEL: func.func @interleaved(
// CHECK:       tile.load %a,{{.*}} vector=8
// CHECK:       tile.reshape
// CHECK-NOT:   sm.convert
func.func @interleaved(%a: !tile.tensor<i8[64, 64] unit 1 align 16 mappable>, %b: !tile.tensor<i8[64, 64] unit 1 align 16 mappable>, %c: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>) attributes {names = ["a", "b", "c"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_i8 = tile.constant value="0" : i8
  %c64 = tile.constant value="64" : i64
  %zero_i32 = tile.constant value="0" : i32
  tile.stage blocks(%c1) label="interleaved" warps=4 resident=1 {
    %staging = sm.staging : !sm.shared<u8[4, 2, 16, 128] swizzle 128>
    sm.await_launch
    %a_tile = tile.load %a, %zero_i8 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<i8[64, 64]>
    %0 = tile.map cast(%a_tile) : !tile.tile<bf16[64, 64]>
    %1 = tile.reshape %0 : !tile.tile<bf16[64, 2, 4, 4, 2]>
    %2 = tile.view %1 axes=[0, 1, 3, 2, 4] : !tile.tile<bf16[64, 2, 4, 4, 2]>
    %3 = tile.reshape %2 : !tile.tile<bf16[64, 64]>
    %b_tile = tile.load %b, %zero_i8 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<i8[64, 64]>
    %4 = tile.map cast(%b_tile) : !tile.tile<bf16[64, 64]>
    %5 = tile.reshape %4 : !tile.tile<bf16[64, 2, 4, 4, 2]>
    %6 = tile.view %5 axes=[0, 1, 3, 2, 4] : !tile.tile<bf16[64, 2, 4, 4, 2]>
    %7 = tile.reshape %6 : !tile.tile<bf16[64, 64]>
    %8 = sm.to_shared %7 : !sm.shared<bf16[64, 64] swizzle 128>
    %9 = sm.mma %3, %8 contracted=[1, 1] : !tile.tile<f32[64, 64]>
    %10 = sm.await values(%9) pending=0 : !tile.tile<f32[64, 64]>
    %11 = tile.map cast(%10) : !tile.tile<bf16[64, 64]>
    sm.store_async %11, %staging, %c starts(%zero_i32, %zero_i32) axes=[0, 1]
    sm.drain_stores %staging
  }
  func.return
}

// -----

// A repack, a repeat and a reshape get layouts that leave each element in its thread.
// CHECK-LABEL: func.func @regrouped(
// CHECK-NOT:   sm.to_shared
// CHECK:       tile.repack {{.*}} : !tile.tile<f4e2m1[4096], "r32 t128:1">
// CHECK:       tile.repeat {{.*}} : !tile.tile<f32[4096], "r32 t128:1">
// CHECK:       tile.reshape {{.*}} : !tile.tile<f32[64, 64], "t64:2, r32 t2:1">
// CHECK-NOT:   sm.convert
func.func @regrouped(%x: !tile.tensor<u8[2048] unit 0 align 16 mappable>, %scales: !tile.tensor<f32[256] unit 0 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["x", "scales", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_ui8 = tile.constant value="0" : ui8
  %zero_f32 = tile.constant value="0.0" : f32
  %c64 = tile.constant value="64" : i64
  %c256 = tile.constant value="256" : i64
  %c2048 = tile.constant value="2048" : i64
  tile.stage blocks(%c1) label="regrouped" warps=4 {
    sm.await_launch
    %x_tile = tile.load %x, %zero_ui8 starts(%c0) steps(%c1) lengths(%c2048) axes=[0] : !tile.tile<u8[2048]>
    %0 = tile.repack %x_tile : !tile.tile<f4e2m1[4096]>
    %scales_tile = tile.load %scales, %zero_f32 starts(%c0) steps(%c1) lengths(%c256) axes=[0] : !tile.tile<f32[256]>
    %1 = tile.repeat %scales_tile axis=0 times=16 : !tile.tile<f32[4096]>
    %2 = tile.map cast(%0) : !tile.tile<f32[4096]>
    %3 = tile.map mul(%2, %1) : !tile.tile<f32[4096]>
    %4 = tile.reshape %3 : !tile.tile<f32[64, 64]>
    tile.store %y, %4 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}

// -----

// Each warp gets one stretch of a scanned axis.
// CHECK-LABEL: func.func @running(
// CHECK:       tile.load {{.*}} vector=4 : !tile.tile<f32[1024], "r4 t32:1 r2 t4:32">
// CHECK-NOT:   sm.convert
func.func @running(%x: !tile.tensor<f32[1024] unit 0 align 16 mappable>, %y: !tile.tensor<f32[1024] unit 0 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %0 = tile.constant value="0.0" : f32
  %1 = tile.constant value="1" : i64
  %2 = tile.constant value="0" : i64
  %3 = tile.constant value="1024" : i64
  tile.stage blocks(%1) label="running" warps=4 {
    sm.await_launch
    %4 = tile.load %x, %0 starts(%2) steps(%1) lengths(%3) axes=[0] : !tile.tile<f32[1024]>
    %5 = tile.scan sources(%4) axis=0 reverse=0 {
    ^bb0(%6: f32, %7: f32):
      %8 = tile.map add(%6, %7) : f32
      tile.yield values(%8)
    } : !tile.tile<f32[1024]>
    tile.store %y, %5 starts(%2) steps(%1) lengths(%3) axes=[0]
  }
  func.return
}

// -----

// A vector that scales an accumulator's columns and its rows is computed as for the rows, in fewer registers.
// CHECK-LABEL: func.func @both_ways(
// CHECK:       %rates = tile.map exp2({{.*}}) : !tile.tile<f32[64], "t8:4 r2 t4:32">
func.func @both_ways(%x: !tile.tensor<f32[64] unit 0 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %zero = tile.constant value="0.0" : f32
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  tile.stage blocks(%c1) label="both_ways" warps=4 resident=1 {
    %ones = tile.constant value="1.0" : !tile.tile<bf16[64, 64]>
    %a = sm.to_shared %ones : !sm.shared<bf16[64, 64] swizzle 128>
    %pending = sm.mma %a, %a contracted=[1, 1] : !tile.tile<f32[64, 64]>
    %square = sm.await values(%pending) pending=0 : !tile.tile<f32[64, 64]>
    %loaded = tile.load %x, %zero starts(%c0) steps(%c1) lengths(%c64) axes=[0] : !tile.tile<f32[64]>
    %rates = tile.map exp2(%loaded) : !tile.tile<f32[64]>
    %columns = tile.view %rates axes=[-1, 0] : !tile.tile<f32[1, 64]>
    %rows = tile.view %rates axes=[0, -1] : !tile.tile<f32[64, 1]>
    %0 = tile.map mul(%square, %columns) : !tile.tile<f32[64, 64]>
    %1 = tile.map mul(%0, %rows) : !tile.tile<f32[64, 64]>
    tile.store %y, %1 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}
