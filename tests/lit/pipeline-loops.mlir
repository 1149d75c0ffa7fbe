// RUN: tilec opt %s -p pipeline-loops | filecheck %s
// RUN: tilec opt %s -p 'pipeline-loops{expand=false}' | filecheck %s --check-prefix ISSUE

// Warp specialisation: a producer fetches into a ring, and the consumers keep one MMA in flight.
// CHECK-LABEL: func.func @gemm(
// CHECK:       sm.channel slots=8 least=2
// CHECK:       sm.role kind="producer" threads=128 registers=40
// CHECK:       sm.fetch
// CHECK-NOT:   sm.mma
// CHECK:       sm.role kind="consumer" threads=256 registers=232
// CHECK-NOT:   sm.fetch
// CHECK:       sm.mma
// CHECK-NEXT:  sm.await pending=1
// CHECK:       sm.release {{.*}} when(
// CHECK:       sm.await values(%{{.*}}) pending=0
!f32_128x256 = !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
func.func @gemm(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_90a"} {
  %most_blocks = tile.constant value="536870912" : i64
  %c64 = tile.constant value="64" : i64
  %c256 = tile.constant value="256" : i64
  %c128 = tile.constant value="128" : i64
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c256) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  %5 = tile.map min(%3, %most_blocks) : i64
  tile.stage blocks(%4) label="gemm" warps=8 resident=1 {
    %a_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %b_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 256] swizzle 128>
    %staging = sm.staging : !sm.shared<u8[8, 2, 16, 128] swizzle 128>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %6 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %7 = %6 to %5 step %blocks : i64 {
      %m = tile.map urem(%7, %0) : i64
      %n = tile.map udiv(%7, %0) : i64
      %8 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %8 low=0 high=268435456 divisor=1 : i64
      %9 = tile.map mul(%n, %c256) : i64
      %n_start = tile.assume %9 low=0 high=268435456 divisor=1 : i64
      %10 = tile.map cast(%m_start) : i32
      %11 = tile.map cast(%n_start) : i32
      %acc = tile.constant value="0.0" : !f32_128x256
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!f32_128x256) : i64 {
        %12 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %12 low=0 high=268435456 divisor=1 : i64
        %13 = tile.map cast(%k_start) : i32
        sm.fetch %a_1, %a starts(%10, %13) axes=[0, 1]
        %a_slot = sm.take %a_1 : !sm.shared<bf16[128, 64] swizzle 128>
        sm.fetch %b_1, %b starts(%13, %11) axes=[0, 1]
        %b_slot = sm.take %b_1 : !sm.shared<bf16[64, 256] swizzle 128>
        %14 = sm.mma %a_slot, %b_slot addend(%acc_2) contracted=[1, 0] : !f32_128x256
        %acc_3 = sm.await values(%14) pending=0 : !f32_128x256
        sm.release %b_1
        sm.release %a_1
        scf.yield %acc_3 : !f32_128x256
      }
      %15 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
      sm.store_async %15, %staging, %c starts(%10, %11) axes=[0, 1]
    } {grid}
    sm.drain_stores %staging
  }
  func.return
}

// -----

// Ping-pong: the second GEMM of the iteration before runs under this one's softmax.
// CHECK-LABEL: func.func @attention(
// CHECK:       sm.turn action="take"
// CHECK-NEXT:  %[[FIRST:.*]] = sm.mma
// CHECK:       %[[LAST:.*]] = sm.mma {{.*}} addend
// CHECK-NEXT:  sm.turn action="pass"
// CHECK-NEXT:  sm.await values(%[[FIRST]]) pending=1
// CHECK:       exp2
// CHECK:       sm.await values(%[[LAST]]) pending=0
!f32_128 = !tile.tile<f32[128], "t8:4 r2 t8:32">
!f32_128x128 = !tile.tile<f32[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">
!f32_128x1 = !tile.tile<f32[128, 1], "t8:4 r2 t8:32, -">
!f32_128x4 = !tile.tile<f32[128, 4], "t8:4 r2 t8:32, t4:1">
func.func @attention(%q: !tile.tensor<bf16["B", "H", "S", 128] unit 3 align 16 mappable>, %k: !tile.tensor<bf16["B", "G", "S", 128] unit 3 align 16 mappable>, %v: !tile.tensor<bf16["B", "G", "S", 128] unit 3 align 16 mappable>, %o: !tile.tensor<bf16["B", "H", "S", 128] unit 3 align 16 mappable>, %B: i64, %H: i64, %S: i64, %G: i64) attributes {names = ["q", "k", "v", "o", "B", "H", "S", "G"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %scale = tile.constant value="0.0883883461356163" : f32
  %log2e = tile.constant value="1.4426950408889634" : f32
  %c128 = tile.constant value="128" : i64
  %neg_inf = tile.constant value="-inf" : f32
  %most_blocks = tile.constant value="536870912" : i64
  %zero_i32 = tile.constant value="0" : i32
  %zero_f32 = tile.constant value="0.0" : f32
  %B_1 = tile.assume %B low=1 high=268435456 divisor=1 : i64
  %H_1 = tile.assume %H low=1 high=268435456 divisor=1 : i64
  %S_1 = tile.assume %S low=1 high=268435456 divisor=1 : i64
  %G_1 = tile.assume %G low=1 high=268435456 divisor=1 : i64
  %0 = tile.map floordiv(%H_1, %G_1) : i64
  %1 = tile.map cdiv(%S_1, %c128) : i64
  %sms = sm.query what="multiprocessors" : i64
  %2 = tile.map mul(%B_1, %H_1) : i64
  %3 = tile.map mul(%2, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  %5 = tile.map min(%3, %most_blocks) : i64
  tile.stage blocks(%4) label="attention" warps=8 resident=1 {
    %q_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 128] swizzle 128>
    %k_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 128] swizzle 128>
    %v_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 128] swizzle 128>
    %staging = sm.staging : !sm.shared<u8[8, 2, 16, 128] swizzle 128>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %6 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %7 = %6 to %5 step %blocks : i64 {
      %m = tile.map urem(%7, %1) : i64
      %8 = tile.map udiv(%7, %1) : i64
      %h = tile.map urem(%8, %H_1) : i64
      %9 = tile.map udiv(%8, %H_1) : i64
      %b = tile.map min(%9, %B_1) : i64
      %g = tile.map floordiv(%h, %0) : i64
      %10 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %10 low=0 high=268435456 divisor=1 : i64
      %11 = tile.map cast(%b) : i32
      %12 = tile.map cast(%h) : i32
      %13 = tile.map cast(%m_start) : i32
      sm.fetch %q_1, %q starts(%11, %12, %13, %zero_i32) axes=[2, 3]
      %q_slot = sm.take %q_1 : !sm.shared<bf16[128, 128] swizzle 128>
      %14 = tile.map cast(%g) : i32
      %total = tile.constant value="0.0" : !f32_128
      %acc = tile.constant value="0.0" : !f32_128x128
      %top = tile.constant value="-3.4028234663852886e+38" : !f32_128
      %15 = tile.iota axis=1 : !tile.tile<i64[1, 4], "-, t4:1">
      %16 = tile.view %total axes=[0, -1] : !f32_128x1
      %17 = tile.map eq(%15, %c0) : !tile.tile<bool[1, 4], "-, t4:1">
      %18 = tile.map select(%17, %16, %zero_f32) : !f32_128x4
      %total_1, %acc_1, %top_1 = scf.for %n = %c0 to %1 step %c1 iter_args(%total_2 = %18, %acc_2 = %acc, %top_2 = %top) -> (!f32_128x4, !f32_128x128, !f32_128) : i64 {
        %19 = tile.map mul(%n, %c128) : i64
        %n_start = tile.assume %19 low=0 high=268435456 divisor=1 : i64
        %20 = tile.map add(%n_start, %c128) : i64
        %n_stop = tile.map min(%20, %S_1) : i64
        %21 = tile.map sub(%n_stop, %n_start) : i64
        %n_length = tile.assume %21 low=1 high=128 divisor=1 : i64
        %22 = tile.map cast(%n_start) : i32
        sm.fetch %k_1, %k starts(%11, %14, %22, %zero_i32) axes=[2, 3]
        %k_slot = sm.take %k_1 : !sm.shared<bf16[128, 128] swizzle 128>
        %23 = sm.mma %q_slot, %k_slot contracted=[1, 1] : !f32_128x128
        %24 = sm.await values(%23) pending=0 : !f32_128x128
        sm.release %k_1
        %25 = tile.iota axis=1 : !tile.tile<i64[1, 128], "-, r2 t4:1 r16">
        %26 = tile.map lt(%25, %n_length) : !tile.tile<bool[1, 128], "-, r2 t4:1 r16">
        %27 = tile.map select(%26, %24, %neg_inf) : !f32_128x128
        %28 = tile.reduce %27 kind="max" axis=1 : !f32_128x1
        %29 = tile.map mul(%28, %scale) : !f32_128x1
        %s = tile.map mul(%27, %scale) : !f32_128x128
        %30 = tile.view %29 axes=[0] : !f32_128
        %new_top = tile.map max(%top_2, %30) : !f32_128
        %31 = tile.view %new_top axes=[0, -1] : !f32_128x1
        %32 = tile.map sub(%s, %31) : !f32_128x128
        %33 = tile.map mul(%32, %log2e) : !f32_128x128
        %p = tile.map exp2(%33) : !f32_128x128
        %34 = tile.map sub(%top_2, %new_top) : !f32_128
        %35 = tile.map mul(%34, %log2e) : !f32_128
        %keep = tile.map exp2(%35) : !f32_128
        %36 = sm.warp_reduce %p kind="add" axis=1 : !f32_128x4
        %37 = tile.view %keep axes=[0, -1] : !f32_128x1
        %38 = tile.map mul(%total_2, %37) : !f32_128x4
        %39 = tile.map add(%38, %36) : !f32_128x4
        %40 = tile.view %keep axes=[0, -1] : !f32_128x1
        %41 = tile.map mul(%acc_2, %40) : !f32_128x128
        %42 = tile.map cast(%p) : !tile.tile<bf16[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">
        sm.fetch %v_1, %v starts(%11, %14, %22, %zero_i32) axes=[2, 3]
        %v_slot = sm.take %v_1 : !sm.shared<bf16[128, 128] swizzle 128>
        %43 = sm.mma %42, %v_slot addend(%41) contracted=[1, 0] : !f32_128x128
        %acc_3 = sm.await values(%43) pending=0 : !f32_128x128
        sm.release %v_1
        scf.yield %39, %acc_3, %new_top : !f32_128x4, !f32_128x128, !f32_128
      }
      %44 = tile.reduce %total_1 kind="add" axis=1 : !f32_128x1
      %total_3 = tile.view %44 axes=[0] : !f32_128
      sm.release %q_1
      %45 = tile.view %total_3 axes=[0, -1] : !f32_128x1
      %46 = tile.map div(%acc_1, %45) : !f32_128x128
      %47 = tile.map cast(%46) : !tile.tile<bf16[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">
      sm.store_async %47, %staging, %o starts(%11, %12, %13, %zero_i32) axes=[2, 3]
    } {grid}
    sm.drain_stores %staging
  }
  func.return
}

// -----

// The producer's 128 threads hold the rows that the 256 consumers did.
// CHECK-LABEL: func.func @conv2d(
// CHECK:       sm.role kind="producer" threads=128
// CHECK:       "t16:8 r8, r8 t8:1"
// CHECK:       sm.copy
// CHECK:       sm.role kind="consumer"
// CHECK-NOT:   sm.copy
!i64_128 = !tile.tile<i64[128], "t8:4 r2 t8:32">
!i64_128_1 = !tile.tile<i64[128], "t32:8 r4">
!i64_128x1 = !tile.tile<i64[128, 1], "t32:8 r4, -">
!bool_128x1 = !tile.tile<bool[128, 1], "t8:4 r2 t8:32, -">
!bool_128x1_1 = !tile.tile<bool[128, 1], "t32:8 r4, -">
!f32_128x256 = !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
func.func @conv2d(%x: !tile.tensor<bf16["B", "H", "W", "C"] unit 3 align 16 mappable>, %w: !tile.tensor<bf16[3, 3, "C", "F"] unit 3 align 16 mappable>, %y: !tile.tensor<bf16["B", "H", "W", "F"] unit 3 align 16 mappable>, %B: i64, %H: i64, %W: i64, %C: i64, %F: i64) attributes {names = ["x", "w", "y", "B", "H", "W", "C", "F"], target = "sm_90a"} {
  %c9 = tile.constant value="9" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %c64 = tile.constant value="64" : i64
  %c256 = tile.constant value="256" : i64
  %c128 = tile.constant value="128" : i64
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %c3 = tile.constant value="3" : i64
  %B_1 = tile.assume %B low=1 high=268435456 divisor=1 : i64
  %H_1 = tile.assume %H low=1 high=268435456 divisor=1 : i64
  %W_1 = tile.assume %W low=1 high=268435456 divisor=1 : i64
  %C_1 = tile.assume %C low=1 high=268435456 divisor=16 : i64
  %F_1 = tile.assume %F low=1 high=268435456 divisor=16 : i64
  %0 = tile.map mul(%B_1, %H_1) : i64
  %1 = tile.map mul(%0, %W_1) : i64
  %2 = tile.map mul(%H_1, %W_1) : i64
  %3 = tile.map max(%1, %c0) : i64
  %4 = tile.map cdiv(%3, %c128) : i64
  %5 = tile.map cdiv(%F_1, %c256) : i64
  %6 = tile.map cdiv(%C_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %7 = tile.map mul(%4, %5) : i64
  %8 = tile.map min(%7, %sms) : i64
  %9 = tile.map min(%7, %most_blocks) : i64
  %10 = tile.map mul(%c9, %6) : i64
  tile.stage blocks(%8) label="conv2d" warps=8 resident=1 {
    %x_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %w_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 256] swizzle 128>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %11 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %12 = %11 to %9 step %blocks : i64 {
      %p = tile.map urem(%12, %4) : i64
      %f = tile.map udiv(%12, %4) : i64
      %13 = tile.map mul(%p, %c128) : i64
      %p_start = tile.assume %13 low=0 high=9223372036854775807 divisor=1 : i64
      %14 = tile.map add(%p_start, %c128) : i64
      %p_stop = tile.map min(%14, %1) : i64
      %15 = tile.map sub(%p_stop, %p_start) : i64
      %p_length = tile.assume %15 low=1 high=128 divisor=1 : i64
      %16 = tile.map mul(%f, %c256) : i64
      %f_start = tile.assume %16 low=0 high=268435456 divisor=1 : i64
      %17 = tile.map add(%f_start, %c256) : i64
      %f_stop = tile.map min(%17, %F_1) : i64
      %18 = tile.map sub(%f_stop, %f_start) : i64
      %f_length = tile.assume %18 low=1 high=256 divisor=1 : i64
      %19 = tile.iota axis=0 : !i64_128
      %20 = tile.map add(%p_start, %19) : !i64_128
      %b = tile.map floordiv(%20, %2) : !i64_128
      %21 = tile.iota axis=0 : !i64_128_1
      %22 = tile.map add(%p_start, %21) : !i64_128_1
      %b_1 = tile.map floordiv(%22, %2) : !i64_128_1
      %23 = tile.iota axis=0 : !i64_128
      %24 = tile.map add(%p_start, %23) : !i64_128
      %25 = tile.map floordiv(%24, %W_1) : !i64_128
      %26 = tile.iota axis=0 : !i64_128_1
      %27 = tile.map add(%p_start, %26) : !i64_128_1
      %28 = tile.map floordiv(%27, %W_1) : !i64_128_1
      %i = tile.map mod(%25, %H_1) : !i64_128
      %i_1 = tile.map mod(%28, %H_1) : !i64_128_1
      %29 = tile.iota axis=0 : !i64_128
      %30 = tile.map add(%p_start, %29) : !i64_128
      %j = tile.map mod(%30, %W_1) : !i64_128
      %31 = tile.iota axis=0 : !i64_128_1
      %32 = tile.map add(%p_start, %31) : !i64_128_1
      %j_1 = tile.map mod(%32, %W_1) : !i64_128_1
      %33 = tile.view %b axes=[0, -1] : !tile.tile<i64[128, 1], "t8:4 r2 t8:32, -">
      %34 = tile.view %b_1 axes=[0, -1] : !i64_128x1
      %35 = tile.map lt(%33, %B_1) : !bool_128x1
      %36 = tile.map lt(%34, %B_1) : !bool_128x1_1
      %37 = tile.map cast(%f_start) : i32
      %acc = tile.constant value="0.0" : !f32_128x256
      %38 = sm.stride %x axis=0 : i64
      %39 = tile.map mul(%34, %38) : !i64_128x1
      %40 = tile.view %i_1 axes=[0, -1] : !i64_128x1
      %41 = sm.stride %x axis=1 : i64
      %42 = tile.map mul(%40, %41) : !i64_128x1
      %43 = tile.view %j_1 axes=[0, -1] : !i64_128x1
      %44 = sm.stride %x axis=2 : i64
      %45 = tile.map mul(%43, %44) : !i64_128x1
      %46 = tile.map add(%39, %42) : !i64_128x1
      %47 = tile.map add(%46, %45) : !i64_128x1
      %acc_1 = scf.for %48 = %c0 to %10 step %c1 iter_args(%acc_2 = %acc) -> (!f32_128x256) : i64 {
        %49 = tile.map udiv(%48, %6) : i64
        %50 = tile.map min(%49, %c9) : i64
        %c = tile.map urem(%48, %6) : i64
        %r = tile.map udiv(%50, %c3) : i64
        %s = tile.map urem(%50, %c3) : i64
        %51 = tile.map add(%i_1, %r) : !i64_128_1
        %52 = tile.map sub(%51, %c1) : !i64_128_1
        %53 = tile.view %52 axes=[0, -1] : !i64_128x1
        %54 = tile.map add(%j_1, %s) : !i64_128_1
        %55 = tile.map sub(%54, %c1) : !i64_128_1
        %56 = tile.view %55 axes=[0, -1] : !i64_128x1
        %57 = tile.map mul(%c, %c64) : i64
        %c_start = tile.assume %57 low=0 high=268435456 divisor=1 : i64
        %58 = tile.map add(%c_start, %c64) : i64
        %c_stop = tile.map min(%58, %C_1) : i64
        %59 = tile.map sub(%c_stop, %c_start) : i64
        %c_length = tile.assume %59 low=1 high=64 divisor=1 : i64
        sm.acquire %x_1
        %60 = tile.map ge(%53, %c0) : !bool_128x1_1
        %61 = tile.map lt(%53, %H_1) : !bool_128x1_1
        %62 = tile.map and(%60, %61) : !bool_128x1_1
        %63 = tile.map ge(%56, %c0) : !bool_128x1_1
        %64 = tile.map lt(%56, %W_1) : !bool_128x1_1
        %65 = tile.map and(%63, %64) : !bool_128x1_1
        %66 = tile.map sub(%C_1, %c_start) : i64
        %67 = tile.map max(%66, %c0) : i64
        %68 = tile.map min(%c_length, %67) : i64
        %69 = tile.map and(%36, %62) : !bool_128x1_1
        %70 = tile.map and(%69, %65) : !bool_128x1_1
        %71 = tile.constant value="0.0" : !tile.tile<bf16[128, 64], "t32:8 r4, r8 t8:1">
        %72 = tile.map add(%c0, %r) : i64
        %73 = tile.map sub(%72, %c1) : i64
        %74 = tile.map add(%c0, %s) : i64
        %75 = tile.map sub(%74, %c1) : i64
        %76 = tile.map add(%47, %c_start) : !i64_128x1
        sm.copy %x_1, %x, %71 starts(%c0, %73, %75, %76) steps(%c1, %c1, %c1, %c1) lengths(%p_length, %68) mask(%70) axes=[-1, -1, -1, 1] vector=8
        %x_slot = sm.take %x_1 : !sm.shared<bf16[128, 64] swizzle 128>
        %77 = tile.map cast(%r) : i32
        %78 = tile.map cast(%s) : i32
        %79 = tile.map cast(%c_start) : i32
        sm.fetch %w_1, %w starts(%77, %78, %79, %37) axes=[2, 3]
        %w_slot = sm.take %w_1 : !sm.shared<bf16[64, 256] swizzle 128>
        %80 = sm.mma %x_slot, %w_slot addend(%acc_2) contracted=[1, 0] : !f32_128x256
        %acc_3 = sm.await values(%80) pending=0 : !f32_128x256
        sm.release %w_1
        sm.release %x_1
        scf.yield %acc_3 : !f32_128x256
      }
      %81 = tile.view %i axes=[0, -1] : !tile.tile<i64[128, 1], "t8:4 r2 t8:32, -">
      %82 = tile.view %j axes=[0, -1] : !tile.tile<i64[128, 1], "t8:4 r2 t8:32, -">
      %83 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
      %84 = sm.convert %83 : !tile.tile<bf16[128, 256], "t8:4 r2 t8:32, r8 t4:1 r8">
      %85 = tile.map lt(%81, %H_1) : !bool_128x1
      %86 = tile.map lt(%82, %W_1) : !bool_128x1
      %87 = tile.map and(%35, %85) : !bool_128x1
      %88 = tile.map and(%87, %86) : !bool_128x1
      tile.store %y, %84 starts(%33, %81, %82, %f_start) steps(%c1, %c1, %c1, %c1) lengths(%p_length, %f_length) mask(%88) axes=[-1, -1, -1, 1] vector=8
    } {grid}
  }
  func.return
}

// -----

// sm_80 has no roles: the same warps copy ahead of their MMAs.
// CHECK-LABEL: func.func @ampere(
// CHECK-NOT:   sm.role
// CHECK:       sm.copy
// CHECK:       scf.for {{.*}} iter_args
// CHECK:       sm.take
// CHECK:       scf.if
// CHECK:       sm.copy
// CHECK:       sm.warp_mma
!f32_128x128 = !tile.tile<f32[128, 128], "t8:4 r2 t2:32 r4, r2 t4:1 r2 t2:64 r4">
func.func @ampere(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_80"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c128 = tile.constant value="128" : i64
  %c64 = tile.constant value="64" : i64
  %c2 = tile.constant value="2" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c128) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%sms, %c2) : i64
  %4 = tile.map mul(%0, %1) : i64
  %5 = tile.map min(%4, %3) : i64
  %6 = tile.map min(%4, %most_blocks) : i64
  tile.stage blocks(%5) label="ampere" warps=4 across=2 resident=2 {
    %a_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %b_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 128] swizzle 128>
    sm.open_channels
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %7 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %8 = %7 to %6 step %blocks : i64 {
      %m = tile.map urem(%8, %0) : i64
      %n = tile.map udiv(%8, %0) : i64
      %9 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %9 low=0 high=268435456 divisor=1 : i64
      %10 = tile.map add(%m_start, %c128) : i64
      %m_stop = tile.map min(%10, %M_1) : i64
      %11 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %11 low=1 high=128 divisor=1 : i64
      %12 = tile.map mul(%n, %c128) : i64
      %n_start = tile.assume %12 low=0 high=268435456 divisor=1 : i64
      %13 = tile.map add(%n_start, %c128) : i64
      %n_stop = tile.map min(%13, %N_1) : i64
      %14 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %14 low=1 high=128 divisor=1 : i64
      %15 = tile.map sub(%M_1, %m_start) : i64
      %16 = tile.map max(%15, %c0) : i64
      %17 = tile.map min(%m_length, %16) : i64
      %18 = tile.map sub(%N_1, %n_start) : i64
      %19 = tile.map max(%18, %c0) : i64
      %20 = tile.map min(%n_length, %19) : i64
      %acc = tile.constant value="0.0" : !f32_128x128
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!f32_128x128) : i64 {
        %21 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %21 low=0 high=268435456 divisor=1 : i64
        %22 = tile.map add(%k_start, %c64) : i64
        %k_stop = tile.map min(%22, %K_1) : i64
        %23 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %23 low=1 high=64 divisor=1 : i64
        sm.acquire %a_1
        %24 = tile.map sub(%K_1, %k_start) : i64
        %25 = tile.map max(%24, %c0) : i64
        %26 = tile.map min(%k_length, %25) : i64
        %27 = tile.constant value="0.0" : !tile.tile<bf16[128, 64], "t16:8 r8, r8 t8:1">
        sm.copy %a_1, %a, %27 starts(%m_start, %k_start) steps(%c1, %c1) lengths(%17, %26) axes=[0, 1] vector=8
        %a_slot = sm.take %a_1 : !sm.shared<bf16[128, 64] swizzle 128>
        sm.acquire %b_1
        %28 = tile.constant value="0.0" : !tile.tile<bf16[64, 128], "t8:16 r8, r8 t16:1">
        sm.copy %b_1, %b, %28 starts(%k_start, %n_start) steps(%c1, %c1) lengths(%26, %20) axes=[0, 1] vector=8
        %b_slot = sm.take %b_1 : !sm.shared<bf16[64, 128] swizzle 128>
        %acc_3 = sm.warp_mma %a_slot, %b_slot addend(%acc_2) contracted=[1, 0] : !f32_128x128
        sm.release %b_1
        sm.release %a_1
        scf.yield %acc_3 : !f32_128x128
      }
      %29 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 128], "t8:4 r2 t2:32 r4, r2 t4:1 r2 t2:64 r4">
      tile.store %c, %29 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] vector=2
    } {grid}
  }
  func.return
}

// -----

// Where to fetch depends on a tile, which one thread cannot work out: the fetch stays put.
// CHECK-LABEL: func.func @chosen(
// CHECK-NOT:   sm.role
// CHECK:       sm.channel slots=1
// CHECK:       sm.fetch
func.func @chosen(%scores: !tile.tensor<f32["E"] unit 0 align 16 mappable>, %w: !tile.tensor<bf16["E", 64, 64] unit 2 align 16 mappable>, %c: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %E: i64) attributes {names = ["scores", "w", "c", "E"], target = "sm_90a"} {
  %c9223372036854775807 = tile.constant value="9223372036854775807" : i64
  %zero_f32 = tile.constant value="0.0" : f32
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %c64 = tile.constant value="64" : i64
  %c8 = tile.constant value="8" : i64
  %c1073741824 = tile.constant value="1073741824" : i64
  %0 = tile.constant value="-1073741824" : i64
  %zero_i32 = tile.constant value="0" : i32
  %E_1 = tile.assume %E low=8 high=8 divisor=8 : i64
  tile.stage blocks(%c1) label="chosen" warps=4 resident=1 {
    %w_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    %scores_tile = tile.load %scores, %zero_f32 starts(%c0) steps(%c1) lengths(%c8) axes=[0] vector=1 : !tile.tile<f32[8], "t8:1">
    %1 = tile.reduce %scores_tile kind="max" axis=0 : !tile.tile<f32[1], "-">
    %2 = tile.map eq(%scores_tile, %1) : !tile.tile<bool[8], "t8:1">
    %3 = tile.map ne(%scores_tile, %scores_tile) : !tile.tile<bool[8], "t8:1">
    %4 = tile.map or(%2, %3) : !tile.tile<bool[8], "t8:1">
    %5 = tile.iota axis=0 : !tile.tile<i64[8], "t8:1">
    %6 = tile.map select(%4, %5, %c9223372036854775807) : !tile.tile<i64[8], "t8:1">
    %7 = tile.reduce %6 kind="min" axis=0 : !tile.tile<i64[1], "-">
    %8 = tile.map eq(%7, %c9223372036854775807) : !tile.tile<bool[1], "-">
    %9 = tile.map select(%8, %c0, %7) : !tile.tile<i64[1], "-">
    %10 = tile.view %9 axes=[] : i64
    %11 = tile.map min(%10, %c1073741824) : i64
    %12 = tile.map max(%11, %0) : i64
    %13 = tile.map cast(%12) : i32
    sm.fetch %w_1, %w starts(%13, %zero_i32, %zero_i32) axes=[1, 2]
    %w_slot = sm.take %w_1 : !sm.shared<bf16[64, 64] swizzle 128>
    %14 = sm.mma %w_slot, %w_slot contracted=[1, 0] : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
    %15 = sm.await values(%14) pending=0 : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
    sm.release %w_1
    tile.store %c, %15 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] vector=2
  }
  func.return
}

// -----

// The scales are read after the product has started, and its slots are released after the addition.
// CHECK-LABEL: func.func @row_bands(
// CHECK:       tile.stage {{.*}} warps=8
// CHECK:       sm.role {{.*}}"consumer"
// CHECK:       sm.take {{.*}} peeks
// CHECK:       sm.mma {{.*}} banded{{.*}}f32[256, 128]
// CHECK-NEXT:  sm.take
// CHECK-NEXT:  sm.from_shared
// CHECK-NEXT:  sm.release
// CHECK:       %[[SUM:.*]] = tile.map add
// CHECK-NEXT:  sm.await values(%[[SUM]])
// CHECK-NEXT:  sm.release
// CHECK-NEXT:  sm.release
!f32_256x128 = !tile.tile<f32[256, 128], "t8:4 r2 t8:32 r2, r2 t4:1 r16">
func.func @row_bands(%a: !tile.tensor<f8e4m3["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<f8e4m3["N", "K"] unit 1 align 16 mappable>, %scales: !tile.tensor<f32["cdiv(K, 128)", "M"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "scales", "c", "M", "K", "N"], target = "sm_90a"} {
  %most_blocks = tile.constant value="536870912" : i64
  %c128 = tile.constant value="128" : i64
  %c256 = tile.constant value="256" : i64
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c256) : i64
  %1 = tile.map cdiv(%N_1, %c128) : i64
  %2 = tile.map cdiv(%K_1, %c128) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  %5 = tile.map min(%3, %most_blocks) : i64
  tile.stage blocks(%4) label="row_bands" warps=8 resident=1 {
    %a_1 = sm.channel slots=1 least=1 : !sm.channel<f8e4m3[256, 128] swizzle 128>
    %b_1 = sm.channel slots=1 least=1 : !sm.channel<f8e4m3[128, 128] swizzle 128>
    %staging = sm.staging : !sm.shared<u8[8, 2, 16, 128] swizzle 128>
    %scales_1 = sm.channel slots=1 least=1 : !sm.channel<f32[1, 256]>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %6 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %7 = %6 to %5 step %blocks : i64 {
      %m = tile.map urem(%7, %0) : i64
      %n = tile.map udiv(%7, %0) : i64
      %8 = tile.map mul(%m, %c256) : i64
      %m_start = tile.assume %8 low=0 high=268435456 divisor=1 : i64
      %9 = tile.map mul(%n, %c128) : i64
      %n_start = tile.assume %9 low=0 high=268435456 divisor=1 : i64
      %10 = tile.map cast(%m_start) : i32
      %11 = tile.map cast(%n_start) : i32
      %acc = tile.constant value="0.0" : !f32_256x128
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!f32_256x128) : i64 {
        %12 = tile.map mul(%k, %c128) : i64
        %k_start = tile.assume %12 low=0 high=268435456 divisor=1 : i64
        %13 = tile.map cast(%k_start) : i32
        sm.fetch %a_1, %a starts(%10, %13) axes=[0, 1]
        %a_slot = sm.take %a_1 : !sm.shared<f8e4m3[256, 128] swizzle 128>
        sm.fetch %b_1, %b starts(%11, %13) axes=[0, 1]
        %b_slot = sm.take %b_1 : !sm.shared<f8e4m3[128, 128] swizzle 128>
        %14 = sm.mma %a_slot, %b_slot contracted=[1, 1] : !f32_256x128
        %15 = sm.await values(%14) pending=0 : !f32_256x128
        sm.release %b_1
        sm.release %a_1
        %16 = tile.map cast(%k) : i32
        sm.fetch %scales_1, %scales starts(%16, %10) axes=[1]
        %scales_slot = sm.take %scales_1 : !sm.shared<f32[1, 256]>
        %17 = sm.from_shared %scales_slot : !tile.tile<f32[1, 256], "-, t8:4 r2 t8:32 r2">
        sm.release %scales_1
        %18 = tile.view %17 axes=[1, -1] : !tile.tile<f32[256, 1], "t8:4 r2 t8:32 r2, -">
        %19 = tile.map mul(%15, %18) : !f32_256x128
        %acc_3 = tile.map add(%acc_2, %19) : !f32_256x128
        scf.yield %acc_3 : !f32_256x128
      }
      %20 = tile.map cast(%acc_1) : !tile.tile<bf16[256, 128], "t8:4 r2 t8:32 r2, r2 t4:1 r16">
      sm.store_async %20, %staging, %c starts(%10, %11) axes=[0, 1]
    } {grid}
    sm.drain_stores %staging
  }
  func.return
}

// -----

// On sm_100a a third role issues the MMAs, and the consumers only read the sums.
// CHECK-LABEL: func.func @tensor_memory(
// CHECK:       sm.role kind="producer"
// CHECK:       sm.fetch
// CHECK:       sm.role kind="issuer"
// CHECK-NOT:   sm.fetch
// CHECK:       sm.tensor_mma
// CHECK:       sm.role kind="consumer"
// CHECK-NOT:   sm.tensor_mma
// CHECK:       sm.read_sums
func.func @tensor_memory(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_100a"} {
  %most_blocks = tile.constant value="536870912" : i64
  %c64 = tile.constant value="64" : i64
  %c256 = tile.constant value="256" : i64
  %c128 = tile.constant value="128" : i64
  %c1 = tile.constant value="1" : i64
  %c0 = tile.constant value="0" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c256) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  %5 = tile.map min(%3, %most_blocks) : i64
  tile.stage blocks(%4) label="tensor_memory" warps=8 resident=1 {
    %a_1 = sm.channel slots=1 least=1 issuer="takes" : !sm.channel<bf16[128, 64] swizzle 128>
    %b_1 = sm.channel slots=1 least=1 issuer="takes" : !sm.channel<bf16[64, 256] swizzle 128>
    %6 = sm.tensor_memory : !sm.shared<u64[2]>
    %sums = sm.channel slots=1 least=1 issuer="fills" : !sm.channel<f32[128, 256] tensor_memory>
    %staging = sm.staging : !sm.shared<u8[8, 2, 16, 128] swizzle 128>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %7 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %8 = %7 to %5 step %blocks : i64 {
      %m = tile.map urem(%8, %0) : i64
      %n = tile.map udiv(%8, %0) : i64
      %9 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %9 low=0 high=268435456 divisor=1 : i64
      %10 = tile.map mul(%n, %c256) : i64
      %n_start = tile.assume %10 low=0 high=268435456 divisor=1 : i64
      sm.acquire %sums
      %11 = tile.map cast(%m_start) : i32
      %12 = tile.map cast(%n_start) : i32
      scf.for %k = %c0 to %2 step %c1 : i64 {
        %13 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %13 low=0 high=268435456 divisor=1 : i64
        %14 = tile.map cast(%k_start) : i32
        sm.fetch %a_1, %a starts(%11, %14) axes=[0, 1]
        %a_slot = sm.take %a_1 : !sm.shared<bf16[128, 64] swizzle 128>
        sm.fetch %b_1, %b starts(%14, %12) axes=[0, 1]
        %b_slot = sm.take %b_1 : !sm.shared<bf16[64, 256] swizzle 128>
        %15 = tile.map gt(%k, %c0) : i1
        sm.tensor_mma %sums, %a_slot, %b_slot, %15 contracted=[1, 0]
        sm.release %b_1
        sm.release %a_1
      }
      sm.publish %sums
      %sums_slot = sm.take %sums : !sm.shared<f32[128, 256] tensor_memory>
      %acc = sm.read_sums %sums_slot : !tile.tile<f32[128, 256], "t8:4 r2 t2:128 t4:32, r2 t4:1 r32">
      sm.release %sums
      %16 = tile.map cast(%acc) : !tile.tile<bf16[128, 256], "t8:4 r2 t2:128 t4:32, r2 t4:1 r32">
      sm.store_async %16, %staging, %c starts(%11, %12) axes=[0, 1]
    } {grid}
    sm.finish_products %6
    sm.free_tensor_memory %6
    sm.drain_stores %staging
  }
  func.return
}

// -----

// The producer converts the weights into a ring of their own, and fetches some trips ahead of itself.
// CHECK-LABEL: func.func @converted(
// CHECK:       sm.role kind="producer"
// CHECK:       sm.fetch %[[RAW:.*]], %w
// CHECK:       sm.take %[[RAW]]
// CHECK-NEXT:  sm.from_shared
// CHECK-NEXT:  sm.release %[[RAW]]
// CHECK:       scf.if
// CHECK:       sm.fetch %[[RAW]]{{.*}} warp=
// CHECK:       sm.acquire %[[RING:.*]]
// CHECK-NEXT:  tile.map cast
// CHECK-NEXT:  sm.put %[[RING]]
// CHECK:       sm.role kind="consumer"
// CHECK-NOT:   tile.map cast
// CHECK:       sm.take %[[RING]]
// CHECK-NEXT:  sm.mma
// CHECK-NEXT:  sm.await pending=1
func.func @converted(%a: !tile.tensor<bf16[128, 1024] unit 1 align 16 mappable>, %w: !tile.tensor<i8[1024, 128] unit 1 align 16 mappable>, %c: !tile.tensor<f32[128, 128] unit 1 align 16 mappable>) attributes {names = ["a", "w", "c"], target = "sm_90a"} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="0" : i64
  %2 = tile.constant value="128" : i64
  %3 = tile.constant value="64" : i64
  %4 = tile.constant value="16" : i64
  %5 = tile.constant value="1" : i1
  %6 = tile.constant value="0" : i32
  tile.require %5 message="a grid of tensor-core products may have at most 536870912 iterations"
  tile.stage blocks(%0) label="converted" warps=8 resident=1 {
    %a_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %w_1 = sm.channel slots=1 least=1 : !sm.channel<i8[64, 128] swizzle 128>
    sm.open_channels
    sm.await_launch
    %7 = sm.query what="block" : i64
    %8 = sm.query what="blocks" : i64
    %9 = tile.assume %7 low=0 high=536870912 divisor=1 : i64
    scf.for %10 = %9 to %0 step %8 : i64 {
      %acc = tile.constant value="0.0" : !tile.tile<f32[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">
      %acc_1 = scf.for %k = %1 to %4 step %0 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">) : i64 {
        %11 = tile.map mul(%k, %3) : i64
        %k_start = tile.assume %11 low=0 high=1024 divisor=1 : i64
        %12 = tile.map cast(%k_start) : i32
        sm.fetch %a_1, %a starts(%6, %12) axes=[0, 1]
        %13 = sm.take %a_1 : !sm.shared<bf16[128, 64] swizzle 128>
        sm.fetch %w_1, %w starts(%12, %6) axes=[0, 1]
        %14 = sm.take %w_1 : !sm.shared<i8[64, 128] swizzle 128>
        %15 = sm.from_shared %14 : !tile.tile<i8[64, 128], "t16:16 r4, r8 t16:1">
        sm.release %w_1
        %16 = tile.map cast(%15) : !tile.tile<bf16[64, 128], "t16:16 r4, r8 t16:1">
        %17 = sm.to_shared %16 : !sm.shared<bf16[64, 128] swizzle 128>
        %18 = sm.mma %13, %17 addend(%acc_2) contracted=[1, 0] : !tile.tile<f32[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">
        %acc_3 = sm.await values(%18) pending=0 : !tile.tile<f32[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">
        sm.release %a_1
        scf.yield %acc_3 : !tile.tile<f32[128, 128], "t8:4 r2 t8:32, r2 t4:1 r16">
      }
      tile.store %c, %acc_1 starts(%1, %1) steps(%0, %0) lengths(%2, %2) axes=[0, 1] vector=2
    } {grid}
  }
  func.return
}

// -----

// Two score products start with no wait between them, and the third MMA runs a trip late.
// CHECK-LABEL: func.func @two_scores(
// CHECK:       sm.turn action="take"
// CHECK-NEXT:  %[[FIRST:.*]] = sm.mma
// CHECK-NEXT:  sm.take
// CHECK-NEXT:  %[[SECOND:.*]] = sm.mma {{.*}} addend(%[[FIRST]])
// CHECK-NEXT:  sm.take
// CHECK-NEXT:  %[[LATE:.*]] = sm.mma
// CHECK-NEXT:  sm.turn action="pass"
// CHECK-NEXT:  sm.await values(%[[SECOND]]) pending=1
// CHECK:       exp2
// CHECK:       sm.await values(%[[LATE]]) pending=0
// CHECK:       tile.map cast
// ISSUE-LABEL: func.func @two_scores(
// ISSUE:       sm.mma {{.*}} #tile.issue<order = 6, in_turn = true>
// ISSUE:       tile.map exp2{{.*}} #tile.issue<order = 14>
// ISSUE:       sm.mma {{.*}} #tile.issue<order = 10, lag = 1, in_turn = true>
func.func @two_scores(%q: !tile.tensor<bf16[128, 64] unit 1 align 16 mappable>, %k: !tile.tensor<bf16[1024, 64] unit 1 align 16 mappable>, %r: !tile.tensor<bf16[1024, 64] unit 1 align 16 mappable>, %v: !tile.tensor<bf16[1024, 64] unit 1 align 16 mappable>, %o: !tile.tensor<f32[128, 64] unit 1 align 16 mappable>) attributes {names = ["q", "k", "r", "v", "o"], target = "sm_90a"} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="0" : i64
  %2 = tile.constant value="64" : i64
  %3 = tile.constant value="128" : i64
  %4 = tile.constant value="16" : i64
  %5 = tile.constant value="0.0" : f32
  %6 = tile.constant value="1" : i1
  %7 = tile.constant value="0" : i32
  tile.require %6 message="a grid of tensor-core products may have at most 536870912 iterations"
  tile.stage blocks(%0) label="two_scores" warps=8 resident=1 {
    %q_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %k_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %r_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    %v_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    %8 = sm.query what="block" : i64
    %9 = sm.query what="blocks" : i64
    %10 = tile.assume %8 low=0 high=536870912 divisor=1 : i64
    scf.for %11 = %10 to %0 step %9 : i64 {
      sm.fetch %q_1, %q starts(%7, %7) axes=[0, 1]
      %12 = sm.take %q_1 : !sm.shared<bf16[128, 64] swizzle 128>
      %acc = tile.constant value="0.0" : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
      %acc_1 = scf.for %n = %1 to %4 step %0 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">) : i64 {
        %13 = tile.map mul(%n, %2) : i64
        %n_start = tile.assume %13 low=0 high=1024 divisor=1 : i64
        %n_stop = tile.map add(%n_start, %2) : i64
        %14 = tile.map sub(%n_stop, %n_start) : i64
        %15 = tile.assume %14 low=1 high=64 divisor=1 : i64
        %16 = tile.map cast(%n_start) : i32
        sm.fetch %k_1, %k starts(%16, %7) axes=[0, 1]
        %17 = sm.take %k_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %18 = sm.mma %12, %17 contracted=[1, 1] : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        %19 = sm.await values(%18) pending=0 : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        sm.release %k_1
        sm.fetch %r_1, %r starts(%16, %7) axes=[0, 1]
        %20 = sm.take %r_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %21 = sm.mma %12, %20 addend(%19) contracted=[1, 1] : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        %22 = sm.await values(%21) pending=0 : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        sm.release %r_1
        %23 = tile.map exp2(%22) : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        %24 = tile.iota axis=1 : !tile.tile<i64[1, 64], "-, r2 t4:1 r8">
        %25 = tile.map lt(%24, %15) : !tile.tile<bool[1, 64], "-, r2 t4:1 r8">
        %26 = tile.map select(%25, %23, %5) : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        %27 = tile.map cast(%26) : !tile.tile<bf16[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        sm.fetch %v_1, %v starts(%16, %7) axes=[0, 1]
        %28 = sm.take %v_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %29 = sm.mma %27, %28 addend(%acc_2) contracted=[1, 0] : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        %acc_3 = sm.await values(%29) pending=0 : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
        sm.release %v_1
        scf.yield %acc_3 : !tile.tile<f32[128, 64], "t8:4 r2 t8:32, r2 t4:1 r8">
      }
      sm.release %q_1
      tile.store %o, %acc_1 starts(%1, %1) steps(%0, %0) lengths(%3, %2) axes=[0, 1] vector=2
    } {grid}
  }
  func.return
}

// -----

// Each trip multiplies the result of the one before, and the schedule says so.
// CHECK-LABEL: func.func @recurrence(
// CHECK:       #tile.schedule<overlap = "serial", obstacle = "result">
func.func @recurrence(%w: !tile.tensor<bf16[1024, 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["w", "y"], target = "sm_90a"} {
  %0 = tile.constant value="1" : i64
  %1 = tile.constant value="16" : i64
  %2 = tile.constant value="0" : i64
  %3 = tile.constant value="64" : i64
  %4 = tile.constant value="1" : i1
  %5 = tile.constant value="0" : i32
  tile.require %4 message="a grid of tensor-core products may have at most 536870912 iterations"
  tile.stage blocks(%0) label="recurrence" warps=4 resident=1 {
    %w_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 64] swizzle 128>
    sm.open_channels
    sm.await_launch
    %6 = sm.query what="block" : i64
    %7 = sm.query what="blocks" : i64
    %8 = tile.assume %6 low=0 high=536870912 divisor=1 : i64
    scf.for %9 = %8 to %0 step %7 : i64 {
      %state = tile.constant value="1.0" : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
      %state_1 = scf.for %k = %2 to %1 step %0 iter_args(%state_2 = %state) -> (!tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">) : i64 {
        %10 = tile.map cast(%state_2) : !tile.tile<bf16[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
        %11 = tile.map mul(%k, %3) : i64
        %12 = tile.map cast(%11) : i32
        sm.fetch %w_1, %w starts(%12, %5) axes=[0, 1]
        %13 = sm.take %w_1 : !sm.shared<bf16[64, 64] swizzle 128>
        %14 = sm.mma %10, %13 contracted=[1, 0] : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
        %state_3 = sm.await values(%14) pending=0 : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
        sm.release %w_1
        scf.yield %state_3 : !tile.tile<f32[64, 64], "t8:4 r2 t4:32, r2 t4:1 r8">
      }
      tile.store %y, %state_1 starts(%2, %2) steps(%0, %0) lengths(%3, %3) axes=[0, 1] vector=2
    } {grid}
  }
  func.return
}
